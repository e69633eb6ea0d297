"""Run Python as a user would: in a process and a directory of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_python(*arguments, cwd):
    # An installed copy of the package could be stale, and would compile the kernel a second time.
    variables = {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        encoding="utf-8",
    )


def extract_code(text):
    """Return the Python blocks of the Markdown `text` as one script, with the same line numbers."""
    lines, is_code = [], False
    for line in text.splitlines():
        is_fence = line.startswith("```")
        lines.append(line if is_code and not is_fence else "")
        is_code = line == "```python" if is_fence else is_code
    return "\n".join(lines)


def choose_markers(code):
    needs_libraries = re.search(r"^(from|import) (bambi|pymc_marketing|pymc_extras)", code, re.M)
    return [pytest.mark.slow, pytest.mark.libraries] if needs_libraries else [pytest.mark.slow]

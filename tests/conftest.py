"""Skip the tests that import a missing optional package, as some are on Python 3.15."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

OPTIONAL_PACKAGES = ["bambi", "cobra", "nutpie", "pymc_bart", "pymc_extras", "pymc_marketing"]
MISSING_PACKAGES = [name for name in OPTIONAL_PACKAGES if find_spec(name) is None]


def skip_on_missing_package(report):
    # The report's text is searched, since it also has the traceback of a failed subprocess.
    for name in MISSING_PACKAGES if report.failed else ():
        if re.search(rf"(Import|ModuleNotFound)Error: .*\b{name}\b", report.longreprtext):
            report.outcome = "skipped"
            report.longrepr = (report.fspath, None, f"Skipped: {name} is not installed")
            break
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_on_missing_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_on_missing_package((yield))


def pytest_addoption(parser):
    parser.addoption(
        "--save-skipped",
        type=Path,
        metavar="FILE",
        help="append the IDs of the skipped tests to FILE, so that `pytest @FILE` runs them",
    )


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--save-skipped"):
        with path.open("a", encoding="utf-8") as file:
            for report in terminalreporter.stats.get("skipped", []):
                print(report.nodeid, file=file)

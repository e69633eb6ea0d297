"""Results in a JSON file, which later runs add to, each with the machine that produced it."""

import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGES = (
    "pymc-geodesic",
    "pymc",
    "numba",
    "numpy",
    "scipy",
    "nutpie",
    "hopsy",
    "PolyRound",
    "tmg-hmc",
    "botorch",
    "torch",
)


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Any]:
        return {key: record["result"] for key, record in self._read_records().items()}

    def list_machines(self) -> list[str]:
        return sorted({record["machine"] for record in self._read_records().values()})

    def put(self, key: str, result: Any) -> None:
        self._write_records({key: {"machine": _describe_machine(), "result": result}})

    def merge(self, other: Path) -> None:
        self._write_records(json.loads(other.read_text()))

    def _read_records(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def _write_records(self, records: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # The file is replaced atomically, so that an interruption cannot leave it incomplete.
        temporary_path = self.path.with_suffix(".draft")
        # One line for each record, so that a new run of one case changes only its own line.
        pairs = sorted((self._read_records() | records).items())
        lines = (
            f"{json.dumps(key)}: {json.dumps(record, default=_to_json)}" for key, record in pairs
        )
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        temporary_path.replace(self.path)


def _to_json(value: Any) -> Any:
    if is_dataclass(value):
        return asdict(value)
    return np.vectorize(lambda number: float(f"{number:.8g}"), otypes=[float])(value).tolist()


@cache
def _describe_machine() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        processor = next(line for line in lines if "model name" in line).split(":")[1].strip()
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}; {', '.join(versions)}"

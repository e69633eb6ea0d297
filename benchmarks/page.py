"""The tables in docs/benchmarks.md, and the options that every command has."""

import textwrap
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.records import Records

_PACKAGE_DIRECTORY = Path(__file__).parent


def build_parser(command: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m benchmarks.{command}", description=description)
    results = _PACKAGE_DIRECTORY / "results" / f"{command}.json"
    parser.add_argument("--only", type=split_commas, metavar="NAME,...", help="cases to run")
    parser.add_argument("--results", type=Path, default=results, help="JSON file to add to")
    parser.add_argument(
        "--docs", type=Path, default=_PACKAGE_DIRECTORY.parent / "docs", help="output directory"
    )
    parser.add_argument("--report", action="store_true", help="run nothing; rewrite the docs")
    return parser


def split_commas(text: str) -> list[str]:
    return text.split(",")


def select_names(
    parser: ArgumentParser, names: list[str] | None, known: Iterable[str]
) -> list[str]:
    """Return ``names``, or all of ``known`` by default. An unknown name is a usage error."""
    known = list(known)
    if unknown := [name for name in names or () if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    return names or known


def format_number(value: float) -> str:
    """Format ``value`` with three significant digits and no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def format_speed_up(ratio: float, qualifier: str = "") -> str:
    """Format ``ratio`` with two significant digits, and mark it if that is below 1."""
    ratio = float(f"{ratio:.2g}")
    text = f"{qualifier} {format_number(ratio)}×".lstrip()
    return text if ratio >= 1 else f"**{text}, slower**"


def format_table(rows: Sequence[dict[str, str]]) -> str:
    """Format ``rows`` as Markdown, with the columns in the order in which they first appear."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = [[row.get(column, "") for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *body] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def rewrite_section(docs: Path, command: str, parts: Sequence[str], records: Records) -> None:
    """Replace the text between the marker comments of ``command`` by ``parts``, and print it."""
    machines = [
        textwrap.fill(f"Measured on {machine}.", 100) for machine in records.list_machines()
    ]
    text = "\n\n".join(part for part in [*parts, *machines] if part)
    print(text)
    replace_between_markers(docs / "benchmarks.md", command, text)


def replace_between_markers(path: Path, marker: str, text: str) -> None:
    begin, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(begin)
    _, separator, after = rest.partition(end)
    if not separator:
        raise SystemExit(f"{path} lacks the markers {begin} and {end}")
    path.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}", encoding="utf-8")

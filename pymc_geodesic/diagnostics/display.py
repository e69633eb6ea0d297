"""A pandas table that prints all of its columns."""

from shutil import get_terminal_size

import pandas as pd


class Table(pd.DataFrame):
    """A table whose ``repr`` has four significant digits, and wraps columns instead of eliding."""

    @property
    def _constructor(self) -> type[Table]:
        return Table

    def __repr__(self) -> str:
        width = get_terminal_size(fallback=(120, 24)).columns
        with pd.option_context(
            *("display.max_columns", None),
            *("display.width", width),
            *("display.float_format", _format_float),
        ):
            return super().__repr__()


def _format_float(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e8 else f"{value:#.4g}"

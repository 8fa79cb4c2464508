"""Table cells that hold numbers, and their Markdown and CSV forms."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from lit_rotinv.io.text import format_csv, format_markdown_table


@dataclass(frozen=True)
class Measurement:
    """A quantity with one value for each seed, shown as mean ± sample standard deviation."""

    values: Sequence[float]
    digits: int = 2
    signed: bool = False

    def format_mean(self) -> str:
        return f"{statistics.fmean(self.values):{'+' * self.signed}z.{self.digits}f}"

    def format_std(self) -> str:
        """Return the standard deviation, or "" for a single value."""
        return f"{statistics.stdev(self.values):.{self.digits}f}" if len(self.values) > 1 else ""

    def __str__(self) -> str:
        return " ± ".join(filter(None, (self.format_mean(), self.format_std())))


Cell = str | int | Measurement
Row = dict[str, Cell]


def align_columns(rows: Sequence[Mapping[str, object]]) -> list[list[object]]:
    """Return a header of all keys, followed by the rows. A missing cell is empty."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    return [[*header], *([row.get(key, "") for key in header] for row in rows)]


def format_rows_as_markdown(rows: Sequence[Mapping[str, object]]) -> str:
    return format_markdown_table(align_columns(rows))


def format_rows_as_csv(rows: Sequence[Row]) -> bytes:
    """Return the table with each standard deviation in a column `<title> spread`."""
    return format_csv(align_columns([_split_measurements(row) for row in rows]))


def _split_measurements(row: Row) -> dict[str, object]:
    cells: dict[str, object] = {}
    for title, cell in row.items():
        # A Decimal keeps its trailing zeros, and is not escaped as a formula if it is negative.
        cells[title] = Decimal(cell.format_mean()) if isinstance(cell, Measurement) else cell
        if isinstance(cell, Measurement) and len(cell.values) > 1:
            cells[f"{title} spread"] = Decimal(cell.format_std())
    return cells

"""CSV and Markdown tables in which users' text stays literal."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def format_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV. Strings are escaped, and numbers are written as numbers."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return buffer.getvalue().encode(errors="surrogateescape")


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`. An underscore inside a word needs no escape."""
    return re.sub(r"([\\|<>*`\[\]&]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def format_markdown_table(rows: Iterable[Sequence[object]]) -> str:
    """Return an aligned Markdown table. The first row is the header."""
    cells = [[escape_markdown(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, "firstrow", "github", disable_numparse=True)

"""Reading class tables from CSV, YAML and the text files that labelling tools export."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import yaml

from lit_rotinv.datasets.classes import (
    MAX_CLASSES,
    ClassTable,
    generate_colors,
    parse_color,
    parse_integer,
)
from lit_rotinv.errors import InputError
from lit_rotinv.io.listing import normalize_name

MAX_TABLE_BYTES = 1 << 20
# The headings of each column. If a table has several, the first in this order is used.
HEADINGS = {
    "name": ("name", "class_name", "class", "label", "title"),
    "color": ("color", "colour", "hex", "rgb"),
    "value": ("value", "pixel_value", "index", "class_id", "id"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
CVAT_LINE = re.compile(r"(.+?):(\d+,\d+,\d+)(:.*)?")
Row = dict[str, str]


def read_class_table(path: Path) -> ClassTable:
    """Read class names with their colors, their mask values, or both.

    Raises:
        InputError: The file is unreadable, ambiguous or inconsistent.
    """
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError("is larger than the limit of 1 MB for a class table")
        text = normalize_name(path.read_text(encoding="utf-8-sig"))
        if path.suffix.lower() in (".yaml", ".yml", ".json"):
            return _make_table(_parse_yaml(text))
        rows = _parse_csv(text)
        if rows is None and path.suffix.lower() == ".txt":
            rows = _parse_lines(text)
        if rows is None:
            raise ValueError("needs a header row with name, and with color, r,g,b or value")
        return _make_table(rows)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8; in a spreadsheet, save as 'CSV UTF-8'") from error
    except (OSError, ValueError, csv.Error, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from error


def _select_columns(cells: dict[str, Any]) -> dict[str, Any]:
    by_heading = {re.sub(r"\s+", "_", key.strip().lower()): cell for key, cell in cells.items()}
    return {
        column: by_heading[heading]
        for column, headings in HEADINGS.items()
        for heading in reversed(headings)
        if heading in by_heading
    }


def _parse_csv(text: str) -> list[Row] | None:
    for delimiter in ",;\t":
        lines = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        for start, header in enumerate(lines):
            columns = _select_columns(dict.fromkeys(header))
            if "name" in columns and {"color", "r", "value"} & columns.keys():
                rows = [row for row in lines[start + 1 :] if "".join(row).strip() and row != header]
                for row in rows:
                    if "".join(row[len(header) :]).strip():
                        raise ValueError(f"the row of {row[0]!r} has more cells than the header")
                cells = (dict(zip(header, map(str.strip, row), strict=False)) for row in rows)
                return list(map(_select_columns, cells))
    return None


def _parse_lines(text: str) -> list[Row] | None:
    """Parse CVAT's `name:r,g,b::` lines, or LabelMe's one name to a line."""
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    matches = [CVAT_LINE.fullmatch(line) for line in lines]
    if all(matches):
        rows = [{"name": match[1], "color": match[2]} for match in matches if match]
    elif any(re.search(r"[\t:=]|[,;]\s*\d|^\d+[\s,;]", line) for line in lines):
        return None
    else:
        # LabelMe lists its void class first, with the value -1.
        rows = [{"name": line} for line in lines if line != "__ignore__"]
    return [row | {"value": str(index)} for index, row in enumerate(rows)]


def _parse_yaml(text: str) -> list[Row]:
    # BaseLoader keeps all scalars as strings: a class named "no", a color of 001122.
    content = yaml.load(text, yaml.BaseLoader)
    if isinstance(content, dict) and isinstance(content.get("classes"), list | dict):
        content = content["classes"]
    if isinstance(content, dict):
        if all(key.isdigit() for key in content):
            return [
                {"value": value, "name": _join_scalars(name)} for value, name in content.items()
            ]
        cells = {name: _join_scalars(node) for name, node in content.items()}
        return [
            {"name": name, "value" if re.fullmatch(r"\d{1,5}", cell) else "color": cell}
            for name, cell in cells.items()
        ]
    if not isinstance(content, list):
        raise ValueError("needs a list of classes, or a line of `name: color` for each")
    return [
        {column: _join_scalars(node) for column, node in _select_columns(row).items()}
        if isinstance(row, dict)
        else {"name": _join_scalars(row), "value": str(index)}
        for index, row in enumerate(content)
    ]


def _join_scalars(node: Any) -> str:
    parts = node if isinstance(node, list) else [node]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("is nested too deeply for a class table")
    return " ".join(parts)


def _make_table(rows: list[Row]) -> ClassTable:
    if not 2 <= len(rows) <= MAX_CLASSES:
        raise ValueError(f"lists {len(rows)} classes; 2 to {MAX_CLASSES} are supported")
    names = []
    colors = []
    values = []
    for number, row in enumerate(rows, 1):
        color = row.get("color") or " ".join(row.get(part, "") for part in "rgb").strip()
        try:
            if not row.get("name") or not (color or row.get("value")):
                raise ValueError("needs a name, and a color or value (in YAML, quote '#3C1098')")
            if re.search(r"[\x00-\x08\x0e-\x1f]", row["name"]):
                raise ValueError(f"the name {row['name']!r} has a control character")
            names.append(row["name"])
            colors += [parse_color(color)] if color else []
            values += [parse_integer(row["value"])] if row.get("value") else []
        except ValueError as error:
            raise ValueError(f"class {number} ({row.get('name', '')}): {error}") from error
    cells: list[Any]
    for column, cells in (("name", names), ("color", colors), ("value", values)):
        if cells and len(set(cells)) != len(rows):
            raise ValueError(f"every class needs a distinct {column}, if any has one")
    return ClassTable(names, colors or generate_colors(len(rows)), values or None, bool(colors))

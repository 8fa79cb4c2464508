"""Class tables: which mask color or value is which class."""

import colorsys
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.errors import InputError

Color = tuple[int, int, int]
MAX_CLASSES = 250
BACKGROUND = "background"
BACKGROUND_COLOR = (48, 48, 48)


class MaskValue(NamedTuple):
    """What a mask pixel holds. A palette or gray mask has both a value and a color."""

    value: int | None
    color: Color | None

    def __str__(self) -> str:
        return format_color(self.color) if self.value is None and self.color else str(self.value)


@dataclass(frozen=True)
class ClassTable:
    """The classes in order.

    Attributes:
        names: Each class's name.
        colors: Each class's color.
        values: Each class's value in index masks, if known.
        has_mask_colors: Whether `colors` occur in the masks, or were generated for figures.
    """

    names: list[str]
    colors: list[Color]
    values: list[int] | None = None
    has_mask_colors: bool = True

    @classmethod
    def from_info(cls, info: DataInfo) -> Self:
        """Return the classes of a trained run."""
        colors = [(r, g, b) for r, g, b in info.colours or generate_colors(len(info.classes))]
        return cls(info.classes, colors, info.mask_values, info.mask_values is None)

    @classmethod
    def from_values(cls, values: list[int], names: list[str] | None = None) -> Self:
        """Return classes with generated colors, by default named after their values."""
        names = names or list(map(str, values))
        colors = generate_colors(len(values))
        if BACKGROUND in names:
            colors[names.index(BACKGROUND)] = BACKGROUND_COLOR
        return cls(names, colors, values, False)

    def to_info_fields(self) -> dict[str, Any]:
        """Return the fields of `DataInfo` that describe the classes."""
        colors = [list(color) for color in self.colors]
        return {"classes": self.names, "colours": colors, "mask_values": self.values}

    def is_matched_by_color(self, has_colors: bool) -> bool:
        """Return whether a mask, which `has_colors` if RGB or paletted, is read by color."""
        return self.values is None or (self.has_mask_colors and has_colors)

    def find_index(self, mask_value: MaskValue, has_colors: bool) -> int | None:
        """Return the index of the class of `mask_value`, if the table has it."""
        by_color = self.is_matched_by_color(has_colors)
        keys: list[Any] = self.colors if by_color else self.values or []
        key = mask_value.color if by_color else mask_value.value
        return keys.index(key) if key in keys else None

    def remove_classes(self, ignore: list[str | int]) -> tuple[Self, list[MaskValue]]:
        """Return the table without the ignored classes, and the values and colors in `ignore`."""
        ignored = [parse_mask_value(entry) for entry in ignore if entry not in self.names]
        removed = {self.find_index(entry, has_colors=entry.color is not None) for entry in ignored}
        kept = [i for i, name in enumerate(self.names) if i not in removed and name not in ignore]
        names = [self.names[i] for i in kept]
        colors = [self.colors[i] for i in kept]
        values = [self.values[i] for i in kept] if self.values else None
        return type(self)(names, colors, values, self.has_mask_colors), ignored


def matches_any_value(mask_value: MaskValue, others: list[MaskValue]) -> bool:
    """Return whether `mask_value` has the color, or else the value, of one of `others`."""
    return any(
        other.color == mask_value.color if other.color else other.value == mask_value.value
        for other in others
    )


def format_color(color: Color) -> str:
    """Return `color` as #RRGGBB."""
    return "#{:02X}{:02X}{:02X}".format(*color)


def generate_colors(count: int) -> list[Color]:
    """Return distinguishable colors for classes that have none."""
    colors = (colorsys.hsv_to_rgb(i * 0.382 % 1, 0.7, 0.95 - i % 3 * 0.2) for i in range(count))
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in colors]


def parse_color(text: Any) -> Color:
    """Parse #RRGGBB or three numbers, or raise ValueError."""
    text = str(text).strip()
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        parts = list(bytes.fromhex(text.lstrip("#")))
    else:
        numbers = re.split(r"[\s,;]+", text.removeprefix("rgb").strip("[]() "))
        parts = [parse_integer(number) for number in numbers]
    if len(parts) != 3 or not all(0 <= part <= 255 for part in parts):
        raise ValueError(f"{text!r} is not a color such as #3C1098 or 60 16 152")
    return parts[0], parts[1], parts[2]


def parse_integer(text: str) -> int:
    """Parse an integer, which a spreadsheet may have written as 3.0 or 3,00."""
    match = re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", text)
    if not match:
        raise ValueError(f"{text!r} is not an integer or a color such as #3C1098")
    return int(match[1])


def parse_mask_value(entry: str | int) -> MaskValue:
    """Parse an entry of `ignore` that is a mask value or a color."""
    try:
        is_value = isinstance(entry, int) or re.fullmatch(r"-?\d{1,5}", entry)
        return MaskValue(int(entry), None) if is_value else MaskValue(None, parse_color(entry))
    except ValueError as error:
        raise InputError(f"ignore: {entry!r} is not a class, a value or a color") from error

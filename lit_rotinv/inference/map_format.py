"""The values, data type, colors and tags of a class map."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_rotinv.datasets.classes import ClassTable, Color
from lit_rotinv.datasets.info import DataInfo

NODATA_COLOR = (128, 128, 128)
NODATA_PERCENT = 255


def encode_classes(probabilities: Tensor) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the class number (index + 1, or 0 at nodata) and the confidence in percent."""
    confidence, indices = probabilities.max(0)
    missing = confidence.isnan()
    numbers = (indices + 1).byte().masked_fill_(missing, 0)
    percent = (100 * confidence).round_().masked_fill_(missing, NODATA_PERCENT).byte()
    return numbers.cpu().numpy(), percent.cpu().numpy()


def parse_class_tags(tags: dict[str, str]) -> dict[int, str]:
    """Return the class name of each value, from the tags of a map."""
    matches = ((re.fullmatch(r"class_(-?\d+)", key), name) for key, name in tags.items())
    return dict(sorted((int(match[1]), name) for match, name in matches if match))


@dataclass(frozen=True)
class MapFormat:
    """Each class's name, color and value. The values are those of the training labels."""

    names: list[str]
    colors: list[Color]
    values: list[int]

    @classmethod
    def from_info(cls, info: DataInfo) -> Self:
        table = ClassTable.from_info(info)
        return cls(table.names, table.colors, table.values or list(range(len(table.names))))

    @cached_property
    def dtype(self) -> str:
        """The smallest of uint8, uint16 and int32 that holds the values."""
        if min(self.values) < 0 or max(self.values) > 65535:
            return "int32"
        return "uint8" if max(self.values) <= 255 else "uint16"

    @cached_property
    def nodata(self) -> int:
        """The largest value of the data type that is not a class."""
        largest = int(np.iinfo(self.dtype).max)
        return max(set(range(largest - len(self.values), largest + 1)) - set(self.values))

    @cached_property
    def lookup(self) -> NDArray[Any]:
        """The map value of each class number."""
        return np.array([self.nodata, *self.values], self.dtype)

    @property
    def tags(self) -> dict[str, str]:
        return {f"class_{value}": name for value, name in zip(self.values, self.names, strict=True)}

    @property
    def colormap(self) -> dict[int, Color] | None:
        """The color table. All 256 entries are set, because libpng needs one at nodata."""
        if self.dtype == "int32":
            return None
        colors = dict(zip(self.values, self.colors, strict=True))
        return dict.fromkeys(range(256), NODATA_COLOR) | colors

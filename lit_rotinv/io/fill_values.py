"""Detection of fill values that a file does not tag as nodata."""

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.io.grid import Window
from lit_rotinv.io.source import ImageSource, Pixels

NEGATIVE_FILL_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31))
MAX_MEASUREMENT = 1e30
# 65535 is also the value of a hot pixel, so it is a fill value only if it is this common.
MIN_SATURATED_FRACTION = 0.05
CORNER_SIZE = 8


def find_fill_value(values: Pixels, invalid: NDArray[np.bool_], dtype: str) -> float | None:
    """Return a conventional fill value that is far from all other valid values, if there is one.

    Args:
        values: Stored values of shape (bands, height, width).
        invalid: A (height, width) mask of pixels to disregard.
        dtype: The stored data type.
    """
    if dtype in ("uint8", "int8"):
        return None
    values = values[:, ~invalid] if invalid.any() else values
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    if max(-low, high) > MAX_MEASUREMENT:
        return low if -low > high else high
    if low in NEGATIVE_FILL_VALUES and not ((values > low) & (values < low / 2)).any():
        return low
    if high == 65535 and not ((values < high) & (values > high / 2)).any():
        return high if (values == high).all(0).mean() >= MIN_SATURATED_FRACTION else None
    return None


def check_zero_border(source: ImageSource) -> None:
    """Reject georeferenced imagery of 3 or more bands with a corner that is valid and all zero."""
    grid = source.grid
    if not grid.is_on_earth or source.band_count < 3 or min(grid.size) < 4 * CORNER_SIZE:
        return
    for top in (0, grid.height - CORNER_SIZE):
        for left in (0, grid.width - CORNER_SIZE):
            if not source.read(Window(top, left, CORNER_SIZE, CORNER_SIZE)).any():
                raise source.make_error(
                    "has a border of zeros that is not tagged as nodata. Pass --data.nodata 0 "
                    "(fit) or --nodata 0 (predict), or pass nan to keep it as data"
                )

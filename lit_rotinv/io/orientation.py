"""EXIF orientations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.io.grid import Size, Window

# The steps from stored to upright pixels, in order: transpose, reverse rows, reverse columns.
_STEPS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def get_upright_size(size: Size, orientation: int) -> Size:
    """Return the size of a stored image of `size` after `orient_pixels`."""
    return (size[1], size[0]) if orientation in _STEPS and _STEPS[orientation][0] else size


def orient_pixels(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate stored (..., height, width) pixels upright."""
    if orientation not in _STEPS:
        return pixels
    transpose, reverse_rows, reverse_columns = _STEPS[orientation]
    pixels = pixels.swapaxes(-2, -1) if transpose else pixels
    return np.ascontiguousarray(pixels[..., :: 1 - 2 * reverse_rows, :: 1 - 2 * reverse_columns])


def get_stored_window(window: Window, upright_size: Size, orientation: int) -> Window:
    """Return the stored window that `orient_pixels` maps to the upright `window`."""
    transpose, reverse_rows, reverse_columns = _STEPS.get(orientation, (False, False, False))
    top = upright_size[0] - window.bottom if reverse_rows else window.top
    left = upright_size[1] - window.right if reverse_columns else window.left
    if transpose:
        return Window(left, top, window.width, window.height)
    return Window(top, left, window.height, window.width)

"""The interface through which every command reads pixels."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Grid, Window

Pixels = NDArray[np.float32]
SAMPLE_WINDOW_SIZE = 32
SAMPLE_LATTICE_SIZE = 8
MAX_FULLY_SAMPLED_PIXELS = 1 << 20


class ImageSource(ABC):
    """Reads any window of one grid as physical values, with NaN in every band of a nodata pixel.

    Attributes:
        path: The file that error messages name.
        grid: The size and georeferencing.
        band_count: The number of bands that `read` returns.
        dtype: The stored data type.
        band_names: The bands' names in lower case, if each has a distinct one.
    """

    def __init__(
        self,
        path: Path,
        grid: Grid,
        band_count: int,
        dtype: str = "float32",
        band_names: list[str] | None = None,
    ) -> None:
        self.path = path
        self.grid = grid
        self.band_count = band_count
        self.dtype = dtype
        self.band_names = band_names

    @abstractmethod
    def read_inside(self, window: Window) -> Pixels:
        """Return a new (bands, height, width) array for a window that is inside the grid."""

    def read(self, window: Window | None = None) -> Pixels:
        """Return (bands, height, width) for `window` or the whole grid. Outside it is NaN."""
        window = window or self.grid.window
        inside = window.intersect(self.grid.window)
        if inside == window:
            return self.read_inside(window)
        pixels = np.full((self.band_count, *window.size), np.nan, np.float32)
        if inside.area:
            pixels[inside.relative_to(window).slices] = self.read_inside(inside)
        return pixels

    def read_validity(self, window: Window) -> NDArray[np.bool_]:
        """Return a (height, width) mask that is False at nodata."""
        return ~np.isnan(self.read(window)[0])

    def sample_pixels(self) -> Pixels:
        """Return valid pixels from a regular lattice of windows, as (bands, count)."""
        if self.grid.window.area <= MAX_FULLY_SAMPLED_PIXELS:
            windows = [self.grid.window]
        else:
            tops, lefts = (
                np.linspace(0, length - SAMPLE_WINDOW_SIZE, SAMPLE_LATTICE_SIZE, dtype=int).tolist()
                for length in self.grid.size
            )
            size = (SAMPLE_WINDOW_SIZE, SAMPLE_WINDOW_SIZE)
            windows = [Window(top, left, *size) for top in tops for left in lefts]
        pixels = np.concatenate([self.read(w).reshape(self.band_count, -1) for w in windows], 1)
        return pixels[:, ~np.isnan(pixels[0])]

    def make_error(self, cause: str) -> InputError:
        """Return an error that names the file and `cause`."""
        return InputError(f"{self.path}: {cause}")


class DerivedSource(ImageSource):
    """The base of sources that have the bands of `source`, on `grid` or on its own grid."""

    def __init__(self, source: ImageSource, grid: Grid | None = None) -> None:
        super().__init__(
            source.path, grid or source.grid, source.band_count, source.dtype, source.band_names
        )
        self.source = source


class ArraySource(ImageSource):
    """A (bands, height, width) array. Non-finite and masked values are nodata."""

    def __init__(self, array: NDArray[Any]) -> None:
        grid = Grid(array.shape[1], array.shape[2])
        super().__init__(Path("array"), grid, len(array), array.dtype.name)
        self.array = array

    def read_inside(self, window: Window) -> Pixels:
        pixels = np.ma.filled(self.array[window.slices].astype(np.float32), np.nan)
        pixels[:, ~np.isfinite(pixels).all(0)] = np.nan
        return pixels


def select_display_bands(source: ImageSource) -> list[int]:
    """Return the indices of the red, green and blue bands, or the likeliest substitutes."""
    names = source.band_names or []
    for triple in (("red", "green", "blue"), ("b04", "b03", "b02")):
        if set(triple) <= set(names):
            return [names.index(name) for name in triple]
    if source.band_count < 3:
        return [0]
    # Multispectral files are ordered by wavelength, and Sentinel-2 starts with a coastal band.
    return (
        [3, 2, 1] if source.band_count > 11 else [2, 1, 0] if source.band_count > 4 else [0, 1, 2]
    )

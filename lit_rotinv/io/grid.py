"""Pixel grids, windows on them, and their georeferencing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import rasterio.warp
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from lit_rotinv.errors import InputError

EARTH_RADIUS = 6_378_137
LONGITUDE_LATITUDE = CRS.from_epsg(4326)
# Two grids are aligned if no corner of one is further than this from a pixel corner of the other.
ALIGNMENT_TOLERANCE = 0.05
# Straight edges bend under reprojection, so they are cut into segments of this many pixels.
SEGMENT_LENGTH = 256

Size = tuple[int, int]
# One shapely geometry, or a NumPy array of them.
Geometries = Any


class Window(NamedTuple):
    """A rectangle of pixels. It may extend beyond its grid."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def from_bounds(cls, left: float, top: float, right: float, bottom: float) -> Self:
        """Return the smallest window that contains these pixel coordinates."""
        row = math.floor(top)
        column = math.floor(left)
        return cls(row, column, math.ceil(bottom) - row, math.ceil(right) - column)

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def area(self) -> int:
        return max(self.height, 0) * max(self.width, 0)

    @property
    def box(self) -> shapely.Polygon:
        return shapely.box(self.left, self.top, self.right, self.bottom)

    @property
    def slices(self) -> Any:
        """An index into the last two axes of an array."""
        return ..., slice(self.top, self.bottom), slice(self.left, self.right)

    def intersect(self, other: Self) -> Self:
        """Return the common pixels. The result has `area` 0 if there are none."""
        return self.from_bounds(
            max(self.left, other.left),
            max(self.top, other.top),
            min(self.right, other.right),
            min(self.bottom, other.bottom),
        )

    def relative_to(self, origin: Self) -> Self:
        """Return this window in the coordinates of an array that holds `origin`."""
        return self._replace(top=self.top - origin.top, left=self.left - origin.left)

    def expand(self, margin: int) -> Self:
        """Return this window with `margin` more pixels on each side."""
        return self.from_bounds(
            self.left - margin, self.top - margin, self.right + margin, self.bottom + margin
        )

    def split(self, height: int, width: int) -> Iterator[Self]:
        """Yield the non-empty intersections with a lattice of cells that starts at (0, 0)."""
        for top in range(self.top // height * height, self.bottom, height):
            for left in range(self.left // width * width, self.right, width):
                yield self.intersect(type(self)(top, left, height, width))

    def to_ranges(self) -> tuple[Size, Size]:
        """Return the window in rasterio's form."""
        return (self.top, self.bottom), (self.left, self.right)


def make_boxes(windows: Sequence[Window], margin: float = 0) -> Geometries:
    """Return the rectangle of each window, grown by `margin`."""
    top, left, height, width = np.reshape(windows, (-1, 4)).T
    return shapely.box(left - margin, top - margin, left + width + margin, top + height + margin)


def scale_size(size: Size, scale: float) -> Size:
    """Return `size` times `scale`, rounded to at least one pixel."""
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def transform_geometries(geometries: Geometries, transform: Affine) -> Geometries:
    """Apply an affine `transform` to every vertex."""
    matrix = np.reshape(transform, (3, 3))

    def apply_transform(points: NDArray[np.float64]) -> NDArray[np.float64]:
        # In place, because the polygons of a map can have millions of vertices.
        result = points @ matrix[:2, :2].T
        result += matrix[:2, 2]
        return result

    return shapely.transform(geometries, apply_transform)


def reproject_geometries(geometries: Geometries, source: CRS, target: CRS) -> Geometries:
    """Reproject every vertex. If either CRS is None, the coordinates are unchanged.

    Raises:
        InputError: A vertex is outside the domain of either CRS.
    """
    if not source or not target or source == target:
        return geometries

    def reproject(points: NDArray[np.float64]) -> NDArray[np.float64]:
        result = np.column_stack(rasterio.warp.transform(source, target, *points.T))
        if not np.isfinite(result).all():
            raise ValueError("out of range")
        return result

    try:
        with rasterio.Env():
            return shapely.transform(geometries, reproject)
    except (CPLE_BaseError, ValueError) as error:
        raise InputError(
            f"coordinates cannot be converted from {source} to {target} ({error})"
        ) from error


@dataclass(frozen=True)
class Grid:
    """A raster's size, and the map from its (column, row) coordinates to its CRS."""

    height: int
    width: int
    transform: Affine = field(default_factory=Affine.identity)
    crs: CRS | None = None

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def window(self) -> Window:
        return Window(0, 0, self.height, self.width)

    @property
    def has_transform(self) -> bool:
        return not self.transform.is_identity

    @property
    def is_on_earth(self) -> bool:
        """Whether pixel coordinates can be converted to longitude and latitude."""
        return bool(
            self.has_transform and self.crs and (self.crs.is_geographic or self.crs.is_projected)
        )

    @property
    def bounds(self) -> tuple[float, ...]:
        return transform_geometries(self.window.box, self.transform).bounds

    @cached_property
    def is_mercator(self) -> bool:
        return bool(self.crs and self.crs.to_dict().get("proj") == "merc")

    @cached_property
    def pixel_size(self) -> float | None:
        """The side in metres of a square with the ground area of the central pixel."""
        if not self.is_on_earth:
            return None
        assert self.crs is not None
        size = math.sqrt(abs(self.transform.determinant))
        _, y = self.transform @ (self.width // 2 + 0.5, self.height // 2 + 0.5)
        if self.crs.is_geographic:
            return size * math.radians(EARTH_RADIUS) * math.sqrt(abs(math.cos(math.radians(y))))
        # Mercator's scale factor is 1 / cos(latitude).
        scale_factor = math.cosh(y / EARTH_RADIUS) if self.is_mercator else 1
        return size * self.crs.linear_units_factor[1] / scale_factor

    def resize(self, size: Size) -> Self:
        """Return a grid of `size` with the same bounds."""
        scale = Affine.scale(self.width / size[1], self.height / size[0])
        transform = self.transform @ scale if self.has_transform else self.transform
        return replace(self, height=size[0], width=size[1], transform=transform)

    def crop(self, window: Window) -> Self:
        """Return the grid of `window`."""
        transform = self.transform @ Affine.translation(window.left, window.top)
        return replace(self, height=window.height, width=window.width, transform=transform)

    def to_pixels(self, geometries: Geometries, crs: CRS | None) -> Geometries:
        """Convert geometries in `crs` to (column, row) coordinates."""
        projected = reproject_geometries(geometries, crs, self.crs)
        return transform_geometries(projected, ~self.transform)

    def from_pixels(self, geometries: Geometries, crs: CRS | None) -> Geometries:
        """Convert geometries in (column, row) coordinates to `crs`."""
        if crs != self.crs:
            geometries = shapely.segmentize(geometries, SEGMENT_LENGTH)
        return reproject_geometries(transform_geometries(geometries, self.transform), self.crs, crs)

    @property
    def footprint_crs(self) -> CRS | None:
        """The CRS in which footprints of different rasters are compared."""
        return LONGITUDE_LATITUDE if self.is_on_earth else None

    def compute_footprint(self, margin: float = 0) -> shapely.Polygon | None:
        """Return the outline in `footprint_crs`, grown by `margin` pixels, if georeferenced."""
        if not self.has_transform:
            return None
        outline = shapely.box(-margin, -margin, self.width + margin, self.height + margin)
        points = shapely.get_coordinates(self.from_pixels(outline, self.footprint_crs))
        if self.is_on_earth and self.crs and not self.crs.is_geographic:
            # An outline that crosses the antimeridian must not span the globe.
            points[:, 0] = np.unwrap(points[:, 0], period=360)
        return shapely.Polygon(points)

    def compute_outline(self, other: Self) -> shapely.Polygon:
        """Return the outline of `other` in this grid's pixel coordinates."""
        return self.to_pixels(other.from_pixels(other.window.box, self.crs), self.crs)

    def find_aligned_window(
        self, other: Self, tolerance: float = ALIGNMENT_TOLERANCE
    ) -> Window | None:
        """Return the window of this grid whose pixels are those of `other`, if there is one."""
        if self.crs and other.crs and self.crs != other.crs:
            return None
        relative = ~self.transform @ other.transform
        left, top = round(relative.c), round(relative.f)
        corners = [(0, 0), (other.width, 0), (0, other.height)]
        error = max(math.dist(relative @ (x, y), (left + x, top + y)) for x, y in corners)
        return Window(top, left, *other.size) if error <= tolerance else None

    def format_bounds(self) -> str:
        """Return the bounds and CRS for an error message."""
        return format_bounds(self.bounds, self.crs)


def format_bounds(bounds: Any, crs: CRS | None) -> str:
    """Return (left, bottom, right, top) and `crs` for an error message."""
    return f"({', '.join(f'{value:.9g}' for value in bounds)}) in {str(crs or 'no CRS')[:40]}"

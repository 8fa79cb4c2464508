"""Areas on the ground in square metres."""

from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from lit_rotinv.io.grid import LONGITUDE_LATITUDE, Geometries, Grid, Window

# A projection whose areas are this close to the ellipsoid's, such as UTM, is used as it is.
MAX_PLANAR_ERROR = 0.005
LATTICE_SIZE = 5


class AreaCalculator:
    """Areas of pixels and polygons on `grid`, which must be on the Earth."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    @cached_property
    def _equal_area_crs(self) -> CRS:
        grid = self.grid
        center = grid.from_pixels(grid.window.box.centroid, LONGITUDE_LATITUDE)
        assert grid.crs is not None
        # In the cylindrical projection, the pixels of these two kinds of CRS stay rectangles.
        if grid.crs.is_geographic or grid.is_mercator:
            return CRS.from_dict(proj="cea", lon_0=center.x, datum="WGS84")
        return CRS.from_dict(proj="laea", lon_0=center.x, lat_0=center.y, datum="WGS84")

    @cached_property
    def constant_pixel_area(self) -> float | None:
        """The planar area of a pixel, if that is its ground area everywhere on the grid."""
        crs = self.grid.crs
        assert crs is not None
        if crs.is_geographic or self.grid.is_mercator:
            return None
        planar = abs(self.grid.transform.determinant) * crs.linear_units_factor[1] ** 2
        rows, columns = np.meshgrid(*(np.linspace(0, n - 1, LATTICE_SIZE) for n in self.grid.size))
        areas = self._measure(shapely.box(columns, rows, columns + 1, rows + 1).ravel())
        return planar if np.abs(areas / planar - 1).max() < MAX_PLANAR_ERROR else None

    def _measure(self, polygons: Geometries) -> NDArray[np.float64]:
        return shapely.area(self.grid.from_pixels(polygons, self._equal_area_crs))

    def compute_polygon_areas(self, polygons: Geometries) -> NDArray[np.float64]:
        """Return the area of each polygon in pixel coordinates."""
        if self.constant_pixel_area:
            return shapely.area(polygons) * self.constant_pixel_area
        return self._measure(polygons)

    def sum_class_areas(self, numbers: NDArray[np.uint8], window: Window) -> NDArray[np.float64]:
        """Return the area of each uint8 value in `numbers`, the pixels of a small `window`."""
        if self.constant_pixel_area:
            return np.bincount(numbers.ravel(), minlength=256) * self.constant_pixel_area
        rows = np.arange(window.top, window.bottom)
        column = window.left + window.width // 2
        row_areas = self._measure(shapely.box(column, rows, column + 1, rows + 1))
        return np.bincount(numbers.ravel(), row_areas.repeat(window.width), 256)

"""A class map as polygons, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio.features
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.io import DatasetReader

from lit_rotinv.inference.areas import AreaCalculator
from lit_rotinv.inference.map_format import MapFormat
from lit_rotinv.io.grid import Geometries, Grid, transform_geometries
from lit_rotinv.io.vector import write_polygons

STRIP_PIXELS = 1 << 23


def trace_polygons(
    numbers: DatasetReader, grid: Grid, strip_pixels: int = STRIP_PIXELS
) -> Iterator[tuple[Geometries, NDArray[np.uint8]]]:
    """Yield batches of a raster's 4-connected polygons in pixel coordinates, and their values.

    Pixels of value 0 are skipped. Polygons that strip borders cut are merged and yielded last.
    """
    cut_polygons = []
    cut_values = []
    for strip in grid.window.split(max(strip_pixels // grid.width, 1), grid.width):
        pixels = numbers.read(1, window=strip.to_ranges())
        shapes = rasterio.features.shapes(pixels, pixels > 0, 4, Affine.translation(0, strip.top))
        traced = [(shapely.geometry.shape(shape), value) for shape, value in shapes]
        polygons = np.array([polygon for polygon, _ in traced], object)
        values = np.array([value for _, value in traced], np.uint8)
        _, tops, _, bottoms = shapely.bounds(polygons).T
        is_cut = (tops == (strip.top or -1)) | ((bottoms == strip.bottom) & (bottoms < grid.height))
        yield polygons[~is_cut], values[~is_cut]
        cut_polygons.append(polygons[is_cut])
        cut_values.append(values[is_cut])
    polygons = np.concatenate(cut_polygons)
    values = np.concatenate(cut_values)
    del cut_polygons
    for value in np.unique(values):
        pieces = polygons[values == value]
        polygons[values == value] = None
        merged = _merge_pieces(pieces)
        yield merged, np.full(len(merged), value)


def _merge_pieces(pieces: Geometries) -> Geometries:
    """Consume `pieces`, and return their union. Holes touch no border, so they skip the overlay."""
    shells = shapely.polygons(shapely.get_exterior_ring(pieces))
    merged = shapely.get_parts(shapely.union_all(shells))
    with_holes = np.flatnonzero(shapely.get_num_interior_rings(pieces))
    points = shapely.point_on_surface(shells[with_holes])
    owners, piece_indices = shapely.STRtree(points).query(merged, "contains")
    for owner in np.unique(owners):
        shell, *holes = shapely.get_rings(merged[owner])
        for index in with_holes[piece_indices[owners == owner]]:
            holes.extend(shapely.get_rings(pieces[index])[1:])
            pieces[index] = None  # Frees the original holes.
        merged[owner] = shapely.polygons(shell, holes)
    return merged


def write_map_polygons(
    numbers: DatasetReader, grid: Grid, map_format: MapFormat, path: Path
) -> None:
    """Write a GeoPackage with the `class`, `value` and `area_m2` of each polygon of a map."""
    calculator = AreaCalculator(grid) if grid.is_on_earth else None
    names = np.array(["", *map_format.names], object)
    for polygons, values in trace_polygons(numbers, grid):
        areas = (
            calculator.compute_polygon_areas(polygons)
            if calculator
            else np.full(len(values), np.nan)
        )
        fields = {
            "class": names[values],
            "value": map_format.lookup[values].astype(np.int32),
            "area_m2": areas,
        }
        write_polygons(
            path, "map", transform_geometries(polygons, grid.transform), grid.crs, fields
        )

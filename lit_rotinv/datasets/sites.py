"""Grouping georeferenced images into mosaics and dates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from lit_rotinv.datasets.image_sources import MosaicSource
from lit_rotinv.datasets.leaks import find_components
from lit_rotinv.io.grid import ALIGNMENT_TOLERANCE, Geometries, Grid, Window
from lit_rotinv.io.source import ImageSource

# Two images are dates of one footprint if this fraction of the smaller lies in the other.
MIN_DATE_OVERLAP = 0.9
# Footprints are grown by this many pixels, so that adjacent images intersect.
ADJACENCY_MARGIN = 1


@dataclass(frozen=True)
class Site:
    """Images whose ground is connected, on one grid.

    Attributes:
        grid: The grid that covers them all.
        dates: One mosaic for each date.
        outlines: The images' outlines in pixel coordinates.
    """

    grid: Grid
    dates: list[ImageSource]
    outlines: Geometries


def find_neighbors(sources: Sequence[ImageSource]) -> tuple[list[list[int]], list[int]]:
    """Return the indices of the images that touch each image, and the date index of each."""
    footprints = np.array(
        [
            s.grid.compute_footprint(ADJACENCY_MARGIN) if s.grid.is_on_earth else None
            for s in sources
        ],
        object,
    )
    pairs = shapely.STRtree(footprints).query(footprints, "intersects")
    first, second = pairs[:, pairs[0] != pairs[1]]
    areas = shapely.area(footprints)
    overlaps = shapely.area(shapely.intersection(footprints[first], footprints[second]))
    is_same_ground = overlaps > MIN_DATE_OVERLAP * np.minimum(areas[first], areas[second])
    neighbors: list[list[int]] = [[] for _ in sources]
    earlier_dates: list[list[int]] = [[] for _ in sources]
    for index, other, is_same in zip(first.tolist(), second.tolist(), is_same_ground, strict=True):
        neighbors[index].append(other)
        if is_same and other < index:
            earlier_dates[index].append(other)
    dates: list[int] = []
    for others in earlier_dates:
        dates.append(min(set(range(len(others) + 1)) - {dates[other] for other in others}))
    return [sorted(indices) for indices in neighbors], dates


def build_sites(sources: Sequence[ImageSource]) -> list[Site]:
    """Return a site for each connected set of images, on the grid of its median pixel size."""
    neighbors, dates = find_neighbors(sources)
    edges = ((index, other) for index, others in enumerate(neighbors) for other in others)
    sites = []
    for indices in find_components(len(sources), edges):
        grids = sorted((sources[i].grid for i in indices), key=lambda grid: grid.pixel_size or 0)
        reference = grids[len(grids) // 2]
        bounds = shapely.total_bounds([reference.compute_outline(grid) for grid in grids])
        tolerance = ALIGNMENT_TOLERANCE * np.array([1, 1, -1, -1])
        grid = reference.crop(Window.from_bounds(*bounds + tolerance))
        mosaics: list[ImageSource] = [
            MosaicSource([sources[i] for i in indices if dates[i] == date], grid)
            for date in sorted({dates[i] for i in indices})
        ]
        outlines = np.array([grid.compute_outline(other) for other in grids], object)
        sites.append(Site(grid, mosaics, outlines))
    return sites

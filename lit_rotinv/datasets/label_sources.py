"""Label sources: class indices for any window of an image's grid."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import rasterio.features
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.enums import Resampling

from lit_rotinv.datasets.image_sources import BlockCache, WarpedSource
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.masks import MaskSource, map_keys
from lit_rotinv.io.grid import Geometries, Grid, Window, make_boxes
from lit_rotinv.io.source import ImageSource

WINDOW_BATCH_SIZE = 1000

Labels = NDArray[np.uint8]
Counts = NDArray[np.float64]


class LabelSource(ABC):
    """Reads any window of `grid` as class indices, with `IGNORE_INDEX` where unlabelled."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    @abstractmethod
    def read_inside(self, window: Window) -> Labels:
        """Return a new (height, width) array for a window that is inside the grid."""

    def read(self, window: Window | None = None) -> Labels:
        """Return (height, width) labels for `window` or the grid. Outside it is unlabelled."""
        window = window or self.grid.window
        inside = window.intersect(self.grid.window)
        if inside == window:
            return self.read_inside(window)
        labels = np.full(window.size, IGNORE_INDEX, np.uint8)
        if inside.area:
            labels[inside.relative_to(window).slices] = self.read_inside(inside)
        return labels

    def count_classes(self, windows: Sequence[Window], num_classes: int) -> Counts:
        """Return the number of pixels of each class in each window: (windows, num_classes)."""
        counts = np.zeros((len(windows), num_classes))
        for row, window in zip(counts, windows, strict=True):
            row[:] = np.bincount(self.read(window).ravel(), minlength=num_classes)[:num_classes]
        return counts

    def estimate_classes(self, windows: Sequence[Window], num_classes: int) -> Counts:
        """Return `count_classes` or, where that is much faster, an approximation of it."""
        return self.count_classes(windows, num_classes)


class Scene(NamedTuple):
    """An image and its labels on one grid."""

    image: ImageSource
    labels: LabelSource


class RasterLabels(LabelSource):
    """A label raster in any CRS and resolution, resampled to `grid` by nearest neighbor."""

    def __init__(self, mask: MaskSource, grid: Grid, lookup: dict[float, int]) -> None:
        super().__init__(grid)
        self.keys = WarpedSource(mask, grid, Resampling.nearest)
        self.lookup = lookup

    def read_inside(self, window: Window) -> Labels:
        return map_keys(self.keys.read(window)[0], self.lookup, IGNORE_INDEX)


class VectorLabels(LabelSource):
    """Polygons in pixel coordinates. A pixel takes the smallest polygon that covers its center.

    Args:
        grid: The grid of the coordinates.
        polygons: The polygons.
        classes: The class index of each polygon.
        fill: The class index of the pixels outside all polygons.
    """

    def __init__(self, grid: Grid, polygons: Geometries, classes: Labels, fill: int) -> None:
        super().__init__(grid)
        order = np.argsort(-shapely.area(polygons), kind="stable")
        self.polygons = polygons[order]
        self.classes = classes[order]
        self.fill = fill
        self.tree = shapely.STRtree(self.polygons)

    def read_inside(self, window: Window) -> Labels:
        labels = np.full(window.size, self.fill, np.uint8)
        indices = np.sort(self.tree.query(window.box))
        # Converting all vertices of a large polygon for every window would dominate the time.
        polygons = self.polygons[indices]
        is_large = shapely.get_num_coordinates(polygons) > 1000
        polygons[is_large] = shapely.intersection(polygons[is_large], window.expand(1).box)
        shapes = [
            (polygon, value)
            for polygon, value in zip(polygons, self.classes[indices].tolist(), strict=True)
            if polygon.area
        ]
        if shapes:
            transform = Affine.translation(window.left, window.top)
            rasterio.features.rasterize(shapes, out=labels, transform=transform)
        return labels

    def estimate_classes(self, windows: Sequence[Window], num_classes: int) -> Counts:
        # The last column collects the unlabelled area.
        counts = np.zeros((len(windows), num_classes + 1))
        for start in range(0, len(windows), WINDOW_BATCH_SIZE):
            batch = counts[start : start + WINDOW_BATCH_SIZE]
            boxes = make_boxes(windows[start : start + WINDOW_BATCH_SIZE])
            rows, indices = self.tree.query(boxes)
            areas = shapely.area(shapely.intersection(boxes[rows], self.polygons[indices]))
            np.add.at(batch, (rows, np.minimum(self.classes[indices], num_classes)), areas)
            batch[:, min(self.fill, num_classes)] += (shapely.area(boxes) - batch.sum(1)).clip(0)
        return counts[:, :num_classes]


class Region(VectorLabels):
    """The pixels whose centers lie in any of `polygons`, which are in pixel coordinates."""

    def __init__(self, grid: Grid, polygons: Geometries) -> None:
        super().__init__(grid, polygons, np.ones(len(polygons), np.uint8), fill=0)

    def contains(self, window: Window) -> NDArray[np.bool_]:
        """Return a (height, width) mask of the window's pixels in the region."""
        return self.read(window) == 1


class RegionLabels(LabelSource):
    """`labels` inside `region` and on the valid pixels of `image`; either may be None."""

    def __init__(
        self, labels: LabelSource, region: Region | None, image: ImageSource | None
    ) -> None:
        super().__init__(labels.grid)
        self.labels = labels
        self.region = region
        self.image = image

    def read_inside(self, window: Window) -> Labels:
        inside = self.region.contains(window) if self.region else np.ones(window.size, bool)
        if not inside.any():
            return np.full(window.size, IGNORE_INDEX, np.uint8)
        labels = np.where(inside, self.labels.read(window), np.uint8(IGNORE_INDEX))
        if self.image and (labels != IGNORE_INDEX).any():
            labels[~self.image.read_validity(window)] = IGNORE_INDEX
        return labels

    def estimate_classes(self, windows: Sequence[Window], num_classes: int) -> Counts:
        counts = self.labels.estimate_classes(windows, num_classes)
        if self.region is None:
            return counts
        # Assumes that the region covers each class of a window in the same proportion.
        covered = self.region.estimate_classes(windows, 2)[:, 1:]
        return counts * np.minimum(covered / np.maximum(counts.sum(1, keepdims=True), 1e-9), 1)


class CachedLabels(LabelSource):
    """`labels` behind a `BlockCache`."""

    def __init__(self, labels: LabelSource, cache: BlockCache) -> None:
        super().__init__(labels.grid)
        self.labels = labels
        self.cache = cache

    def read_inside(self, window: Window) -> Labels:
        return self.cache.read(self.labels.read, self.grid, window)

    def estimate_classes(self, windows: Sequence[Window], num_classes: int) -> Counts:
        return self.labels.estimate_classes(windows, num_classes)

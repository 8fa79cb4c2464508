"""Image sources that are composed of other sources."""

import math
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio.warp
import shapely
import torch
from numpy.typing import NDArray
from rasterio.enums import Resampling

from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Grid, Size, Window
from lit_rotinv.io.raster import Raster, ReadOptions, get_distinct_names, resolve_bands
from lit_rotinv.io.source import DerivedSource, ImageSource, Pixels
from lit_rotinv.io.strips import get_input_window, resize_window

CACHE_BLOCK_SIZE = 256
CACHE_BYTES = 256 << 20


class ResizedSource(DerivedSource):
    """`source` resized to `size`, with anti-aliasing."""

    def __init__(self, source: ImageSource, size: Size) -> None:
        super().__init__(source, source.grid.resize(size))

    def read_inside(self, window: Window) -> Pixels:
        sizes = (self.source.grid.size, self.grid.size)
        if sizes[0] == sizes[1]:
            return self.source.read(window)
        pixels = torch.from_numpy(self.source.read(get_input_window(window, *sizes)))
        return resize_window(pixels, window, *sizes).numpy()


class WarpedSource(DerivedSource):
    """`source` on another grid, in any CRS. Aligned grids are read without resampling."""

    def __init__(
        self, source: ImageSource, grid: Grid, resampling: Resampling = Resampling.bilinear
    ) -> None:
        super().__init__(source, grid)
        self.resampling = resampling
        self.aligned_window = source.grid.find_aligned_window(grid)

    def read_inside(self, window: Window) -> Pixels:
        if origin := self.aligned_window:
            shifted = window._replace(top=window.top + origin.top, left=window.left + origin.left)
            return self.source.read(shifted)
        target = self.grid.crop(window)
        outline = self.source.grid.compute_outline(target)
        ratio = math.sqrt(outline.area / window.area)
        needed = Window.from_bounds(*outline.bounds).expand(2 + math.ceil(ratio))
        needed = needed.intersect(self.source.grid.window)
        pixels = np.full((self.band_count, *window.size), np.nan, np.float32)
        if needed.area:
            source_grid = self.source.grid.crop(needed)
            # Grids without a CRS share one plane, and GDAL needs a name for it.
            crs = source_grid.crs or target.crs or "EPSG:3857"
            # Without XSCALE and YSCALE, GDAL derives the filter radius from each window's shape.
            rasterio.warp.reproject(
                self.source.read(needed), pixels, src_transform=source_grid.transform, src_crs=crs,
                dst_transform=target.transform, dst_crs=target.crs or crs, src_nodata=np.nan,
                dst_nodata=np.nan, resampling=self.resampling, XSCALE=1 / ratio, YSCALE=1 / ratio,
            )  # fmt: skip
        return pixels


class MosaicSource(DerivedSource):
    """Several sources on one grid. Where they overlap, the first valid pixel is used."""

    def __init__(self, sources: Sequence[ImageSource], grid: Grid) -> None:
        super().__init__(sources[0], grid)
        self.members = [WarpedSource(source, grid) for source in sources]
        self.outlines = [grid.compute_outline(source.grid) for source in sources]
        self.tree = shapely.STRtree(self.outlines)

    def read_inside(self, window: Window) -> Pixels:
        pixels = np.full((self.band_count, *window.size), np.nan, np.float32)
        for index in sorted(self.tree.query(window.box)):
            overlap = window.intersect(Window.from_bounds(*self.outlines[index].bounds))
            target = pixels[overlap.relative_to(window).slices]
            missing = np.isnan(target[0])
            if overlap.area and missing.any():
                np.copyto(target, self.members[index].read(overlap), where=missing)
        return pixels


class BandStack(ImageSource):
    """The bands of several files of one footprint, on the grid with the finest pixels."""

    def __init__(self, rasters: list[Raster], names: list[str], grid: Grid) -> None:
        dtype = np.result_type(*(raster.dtype for raster in rasters)).name
        super().__init__(rasters[0].path, grid, len(rasters), dtype, get_distinct_names(names))
        self.rasters = rasters
        self.names = names
        self.members = [WarpedSource(raster, grid) for raster in rasters]
        self.files = sorted({path for raster in rasters for path in raster.files})
        self.stored_band_count = len(rasters)
        self.is_georeferenced = grid.has_transform

    def select_bands(self, indices: Sequence[int]) -> Self:
        """Return a stack of a subset of the bands, by index from 0."""
        stack = type(self)(
            [self.rasters[i] for i in indices], [self.names[i] for i in indices], self.grid
        )
        stack.stored_band_count = self.stored_band_count
        return stack

    def read_inside(self, window: Window) -> Pixels:
        pixels = np.concatenate([member.read(window) for member in self.members])
        pixels[:, np.isnan(pixels).any(0)] = np.nan
        return pixels


FileSource = Raster | BandStack


def open_band_stack(paths: list[Path], options: ReadOptions) -> BandStack:
    """Stack the bands of `paths` in natural order. Each is named after what differs in its stem.

    Raises:
        InputError: The files do not cover the same ground.
    """
    paths = sorted(paths, key=lambda path: _get_natural_key(path.name))
    file_options = replace(options, bands=None, preferred_names=None)
    files = [Raster(path, file_options) for path in paths]
    finest = max(files, key=lambda raster: raster.grid.window.area)
    for raster in files:
        _check_same_ground(raster, finest)
    words = [re.split(r"[\s_.-]+", path.stem.lower()) for path in paths]
    common = set(words[0]).intersection(*words)
    rasters = []
    names = []
    for raster, stem_words in zip(files, words, strict=True):
        stem = "_".join(word for word in stem_words if word not in common) or "undefined"
        for index in range(len(raster.bands)):
            rasters.append(raster.select_bands([index]))
            names.append(f"{stem}_{index + 1}" if len(raster.bands) > 1 else stem)
    stack = BandStack(rasters, names, finest.grid)
    selected = resolve_bands(paths[0].parent, names, options)
    return stack.select_bands([band - 1 for band in selected]) if selected else stack


def _get_natural_key(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.lower()))]


def _check_same_ground(raster: Raster, reference: Raster) -> None:
    if raster.palette:
        raise raster.make_error("has a color table, so it cannot be stacked as a band")
    outline = reference.grid.compute_outline(raster.grid)
    tolerance = 2 * math.sqrt(outline.area / raster.grid.window.area)
    if shapely.hausdorff_distance(outline, reference.grid.window.box) > tolerance:
        raise raster.make_error(
            f"covers other ground than {reference.path}: its bounds are "
            f"{raster.grid.format_bounds()}, not {reference.grid.format_bounds()}. "
            "Stacked bands must have one footprint"
        )


def group_band_files(paths: list[Path]) -> list[list[Path]]:
    """Return the files of each band stack: one stack, or one per directory if bands repeat."""
    by_directory: dict[Path, list[Path]] = {}
    for path in paths:
        by_directory.setdefault(path.parent, []).append(path)
    groups = list(by_directory.values())
    if len(groups) in (1, len(paths)):
        return [paths]
    try:
        stacks = [open_band_stack(group, ReadOptions()) for group in groups if len(group) > 1]
    except InputError:
        return groups
    band_names = [name for stack in stacks for name in set(stack.names)]
    file_names = [path.name for path in paths]
    has_repeats = any(len(set(names)) < len(names) for names in (band_names, file_names))
    return groups if has_repeats else [paths]


class BlockCache:
    """A least-recently-used cache of decoded blocks, shared by the sources of a data set."""

    def __init__(self, max_bytes: int = CACHE_BYTES) -> None:
        self.max_bytes = max_bytes
        self.byte_count = 0
        self.blocks: OrderedDict[Hashable, NDArray[Any]] = OrderedDict()

    def read(
        self, read: Callable[[Window], NDArray[Any]], grid: Grid, window: Window
    ) -> NDArray[Any]:
        """Return `read(window)`, assembled from cached calls on whole blocks of `grid`."""
        size = CACHE_BLOCK_SIZE
        result = None
        for part in window.split(size, size):
            block_window = Window(part.top // size * size, part.left // size * size, size, size)
            key = (read, block_window)
            if key not in self.blocks:
                self.blocks[key] = read(block_window.intersect(grid.window))
                self.byte_count += self.blocks[key].nbytes
            self.blocks.move_to_end(key)
            block = self.blocks[key]
            if result is None:
                result = np.empty((*block.shape[:-2], *window.size), block.dtype)
            result[part.relative_to(window).slices] = block[part.relative_to(block_window).slices]
            while self.byte_count > self.max_bytes:
                self.byte_count -= self.blocks.popitem(last=False)[1].nbytes
        assert result is not None
        return result


class CachedSource(DerivedSource):
    """`source` behind a `BlockCache`."""

    def __init__(self, source: ImageSource, cache: BlockCache) -> None:
        super().__init__(source)
        self.cache = cache

    def read_inside(self, window: Window) -> Pixels:
        return self.cache.read(self.source.read, self.grid, window)

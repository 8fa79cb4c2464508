"""The figure of a split over its imagery."""

import math
from pathlib import Path

import numpy as np
import shapely
import torch
from matplotlib.patches import PathPatch
from matplotlib.path import Path as Outline

from lit_rotinv.datasets.ground import Ground, LabeledSite
from lit_rotinv.datasets.ground_splits import Regions
from lit_rotinv.io.grid import Geometries, Window, scale_size
from lit_rotinv.io.source import Pixels, select_display_bands
from lit_rotinv.plotting import (
    MAX_IMAGE_SIZE,
    add_legend,
    create_image_grid,
    save_figure,
    show_image,
)

SPLIT_COLORS = {"train": (0, 114, 178), "val": (240, 228, 66), "test": (213, 0, 50)}
MAX_SITE_COUNT = 9
# Reading a larger site would take minutes, so it is sampled on a lattice of `COARSE_SIZE` a side.
MAX_READ_PIXELS = 200_000_000
COARSE_SIZE = 48


def _read_thumbnail(site: LabeledSite) -> Pixels:
    image = site.native_image
    grid = image.grid
    bands = select_display_bands(image)
    if grid.window.area > MAX_READ_PIXELS:
        size = scale_size(grid.size, COARSE_SIZE / max(grid.size))
        rows, columns = (
            ((np.arange(n) + 0.5) * full / n).astype(int)
            for n, full in zip(size, grid.size, strict=True)
        )
        pixels = [
            [image.read(Window(int(r), int(c), 1, 1))[bands, 0, 0] for c in columns] for r in rows
        ]
        return np.array(pixels).transpose(2, 0, 1)
    step = math.ceil(max(grid.size) / MAX_IMAGE_SIZE)
    strips = grid.window.split(step * max(1, 256 // step), grid.width)
    return np.concatenate([image.read(strip)[:, ::step, ::step][bands] for strip in strips], 1)


def _make_outline(polygons: Geometries) -> Outline:
    """Return one path for all polygons; a patch for each would take seconds."""
    rings = shapely.get_rings(shapely.orient_polygons(polygons))
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    is_first = np.diff(ring_indices, prepend=-1) > 0
    return Outline(points, np.where(is_first, Outline.MOVETO, Outline.LINETO))


def write_split_figure(ground: Ground, regions: list[Regions], path: Path) -> None:
    """Draw the regions of each split over the imagery of the largest sites."""
    pairs = sorted(
        zip(ground.sites, regions, strict=True), key=lambda pair: -pair[0].grid.window.area
    )
    pairs = pairs[:MAX_SITE_COUNT]
    column_count = math.ceil(math.sqrt(len(pairs)))
    figure, axes_grid = create_image_grid(
        math.ceil(len(pairs) / column_count), column_count, 8 / column_count
    )
    for axes, (site, site_regions) in zip(axes_grid.flat, pairs, strict=False):
        extent = (0, site.grid.width, site.grid.height, 0)
        show_image(axes, torch.from_numpy(_read_thumbnail(site)), extent=extent)
        for split, color in SPLIT_COLORS.items():
            outline = _make_outline(site_regions[split])
            rgb = tuple(np.array(color) / 255)
            axes.add_artist(PathPatch(outline, facecolor=(*rgb, 0.3), edgecolor=rgb, linewidth=0.8))
    for axes in axes_grid.flat[len(pairs) :]:
        axes.set_visible(False)
    omitted_count = len(ground.sites) - len(pairs)
    figure.suptitle(
        "The split" + (f" ({omitted_count} more sites are in split.gpkg)" if omitted_count else "")
    )
    add_legend(figure, ["training", "validation", "test"], list(SPLIT_COLORS.values()))
    save_figure(figure, path)

"""The path from an image source to class probabilities on its own grid."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import shapely
import torch
from torch import Tensor

from lit_rotinv.datasets.image_sources import MosaicSource, ResizedSource
from lit_rotinv.datasets.label_sources import Region
from lit_rotinv.errors import InputError
from lit_rotinv.inference.engine import Engine
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.io.grid import Size, Window, scale_size
from lit_rotinv.io.source import DerivedSource, ImageSource, Pixels
from lit_rotinv.io.strips import STRIP_ROWS, get_input_window, resize_strips

# A wider scene is predicted in vertical panels, so that a row of tiles stays below this size.
MAX_ROW_BYTES = 128 << 20
# The context, in network pixels, that a file of a mosaic gets from its neighbors.
CONTEXT_MARGIN = 64

# A window of the output grid, and its (classes, height, width) probabilities with NaN at nodata.
Strip = tuple[Window, Tensor]


class _Neighbor(DerivedSource):
    """A file that only gives context. If it is corrupt, that is reported for its own map."""

    def read_inside(self, window: Window) -> Pixels:
        try:
            return self.source.read(window)
        except InputError:
            return np.full((self.band_count, *window.size), np.nan, np.float32)


class _MosaicContext(MosaicSource):
    """A file with its neighbors around it. They never fill nodata inside the file."""

    own_window: Window

    def read_inside(self, window: Window) -> Pixels:
        pixels = np.full((self.band_count, *window.size), np.nan, np.float32)
        inside = window.intersect(self.own_window)
        if inside != window:
            pixels = super().read_inside(window)
        if inside.area:
            pixels[inside.relative_to(window).slices] = self.members[0].read(inside)
        return pixels


@dataclass(eq=False)
class ScenePrediction:
    """The prediction of one scene, or of some of its rows.

    Attributes:
        source: The image.
        network_size: The size to which it is resized for the network.
        tiler: The tile layout.
        num_classes: The number of classes.
        neighbors: Adjacent images, which give context beyond its border.
        region: The pixels to predict. By default all.
        aoi: If given, pixels outside it are nodata.
    """

    source: ImageSource
    network_size: Size
    tiler: Tiler
    num_classes: int
    neighbors: Sequence[ImageSource] = ()
    region: Window | None = None
    aoi: Region | None = None

    def __post_init__(self) -> None:
        self.error: InputError | None = None
        grid = self.source.grid
        self.scale = (self.network_size[0] * self.network_size[1] / grid.window.area) ** 0.5
        self.extent = grid.window
        context = self.source
        network_size = self.network_size
        if self.neighbors:
            outlines = [grid.compute_outline(other.grid).buffer(-0.5) for other in self.neighbors]
            bounds = shapely.total_bounds([grid.window.box, *outlines])
            margin = round(CONTEXT_MARGIN / self.scale)
            self.extent = Window.from_bounds(*bounds).intersect(grid.window.expand(margin))
            members = [self.source, *map(_Neighbor, self.neighbors)]
            context = _MosaicContext(members, grid.crop(self.extent))
            context.own_window = grid.window.relative_to(self.extent)
            network_size = scale_size(self.extent.size, self.scale)
        self.resized = ResizedSource(context, network_size)

    def _list_panels(self) -> list[tuple[Window, Window]]:
        """Return each panel in the coordinates of `extent`, and the network pixels it needs."""
        region = self.region or self.source.grid.window
        if self.aoi:
            region = region.intersect(Window.from_bounds(*shapely.total_bounds(self.aoi.polygons)))
        if not region.area:
            return []
        tile_height = self.tiler.compute_offsets(self.resized.grid.height)[0]
        row_count = max(tile_height * self.scale, 2 * STRIP_ROWS)
        width = max(512, int(MAX_ROW_BYTES / (4 * self.num_classes * row_count)) // 512 * 512)
        panels = [panel.relative_to(self.extent) for panel in region.split(region.bottom, width)]
        sizes = (self.resized.grid.size, self.extent.size)
        return [(panel, get_input_window(panel, *sizes)) for panel in panels]

    def read_tiles(self) -> Iterator[Tensor]:
        """Yield the tiles of each panel. A read error ends them, and is kept in `error`."""

        def read(window: Window) -> Tensor:
            return torch.from_numpy(self.resized.read(window))

        try:
            for _, needed in self._list_panels():
                for window, tile in self.tiler.read_tiles(read, self.resized.grid.size, needed):
                    yield tile if self._is_needed(window) else torch.full_like(tile, torch.nan)
        except InputError as error:
            self.error = error

    def _is_needed(self, window: Window) -> bool:
        if self.aoi is None:
            return True
        covered = get_input_window(window, self.extent.size, self.resized.grid.size)
        shifted = covered._replace(
            top=covered.top + self.extent.top, left=covered.left + self.extent.left
        )
        return bool(
            len(self.aoi.tree.query(shifted.expand(8 + int(2 / self.scale)).box, "intersects"))
        )

    def blend(self, outputs: Iterator[Tensor]) -> Iterator[Strip]:
        """Yield strips on the source's grid from the engine's outputs for `read_tiles`.

        Raises:
            InputError: The source could not be read.
        """

        def check_outputs() -> Iterator[Tensor]:
            yield from outputs
            raise self.error or AssertionError("fewer outputs than tiles")

        checked = check_outputs()
        sizes = (self.resized.grid.size, self.extent.size)
        for panel, needed in self._list_panels():
            blended = self.tiler.blend(checked, sizes[0], needed, self.num_classes)
            window = Window(
                panel.top + self.extent.top, panel.left + self.extent.left, 0, panel.width
            )
            for strip in resize_strips(blended, *sizes, panel):
                window = window._replace(top=window.bottom, height=strip.shape[1])
                yield window, self._mask_strip(window, strip)
            # Tiles that the last strip did not need must not be taken for the next panel's.
            for _ in blended:
                pass

    def _mask_strip(self, window: Window, strip: Tensor) -> Tensor:
        # Resizing blurs the border of nodata, so it is then taken from the source again.
        masks = (
            [self.source.read_validity(window)]
            if self.resized.grid.size != self.extent.size
            else []
        )
        masks += [self.aoi.contains(window)] if self.aoi else []
        for valid in masks:
            if not valid.all():
                strip = strip.masked_fill(torch.from_numpy(~valid).to(strip.device), torch.nan)
        return strip


def predict_scenes(
    engine: Engine, scenes: Iterable[ScenePrediction]
) -> Iterator[tuple[ScenePrediction, Iterator[Strip]]]:
    """Yield each scene with its strips. Batches span scenes, so consume each before the next."""

    def read_tiles() -> Iterator[tuple[ScenePrediction, Tensor]]:
        previous = torch.full((1, 1, 1), torch.nan)
        for scene in scenes:
            # A scene may have no tile, so an empty one marks its start, in the batch's shape.
            yield scene, torch.full((), torch.nan).expand(previous.shape)
            for previous in scene.read_tiles():
                yield scene, previous

    for scene, items in groupby(engine.map(read_tiles()), lambda item: item[0]):
        yield scene, scene.blend(output for _, output in islice(items, 1, None))

"""The preview image: the imagery next to its map, with a legend."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from lit_rotinv.inference.map_format import NODATA_COLOR, MapFormat
from lit_rotinv.io.grid import Size, Window
from lit_rotinv.io.source import DerivedSource, ImageSource, Pixels, select_display_bands

PREVIEW_SIZE = 800
MIN_PREVIEW_SIZE = 256
LEGEND_WIDTH = 220
LEGEND_LINE_HEIGHT = 20
MARGIN = 10


class Thumbnail:
    """Every n-th pixel of a raster of `size`, collected from its windows."""

    def __init__(self, size: Size, band_count: int) -> None:
        self.step = math.ceil(max(size) / PREVIEW_SIZE)
        shape = (band_count, *(math.ceil(length / self.step) for length in size))
        self.pixels = np.full(shape, np.nan, np.float32)

    def add(self, window: Window, pixels: NDArray[Any], bands: Any = slice(None)) -> None:
        """Record `bands` of the (bands, height, width) `pixels` of `window`."""
        step = self.step
        sampled = pixels[:, -window.top % step :: step, -window.left % step :: step][bands]
        target = Window(
            math.ceil(window.top / step), math.ceil(window.left / step), *sampled.shape[1:]
        )
        self.pixels[target.slices] = sampled


class RecordedSource(DerivedSource):
    """`source`, whose reads fill `thumbnail`, so that the preview needs no second decoding."""

    def __init__(self, source: ImageSource) -> None:
        super().__init__(source)
        self.display_bands = select_display_bands(source)
        self.thumbnail = Thumbnail(source.grid.size, len(self.display_bands))

    def read_inside(self, window: Window) -> Pixels:
        pixels = self.source.read(window)
        self.thumbnail.add(window, pixels, self.display_bands)
        return pixels

    def read_validity(self, window: Window) -> NDArray[np.bool_]:
        return self.source.read_validity(window)


def render_preview(imagery: Pixels, numbers: Pixels, map_format: MapFormat) -> bytes:
    """Return a JPEG of the (bands, h, w) `imagery` next to the (h, w) class `numbers`."""
    valid = imagery[:, ~np.isnan(imagery[0])]
    low, high = np.percentile(valid[:, ::7], (1, 99)) if valid.size else (0, 1)
    stretched = np.nan_to_num((imagery - low) / (high - low or 1), nan=0.5).clip(0, 1)
    rgb = np.broadcast_to((255 * stretched).astype(np.uint8), (3, *imagery.shape[1:]))
    palette = np.array([NODATA_COLOR, *map_format.colors], np.uint8)
    factor = max(1, MIN_PREVIEW_SIZE // max(rgb.shape[1:]))
    width, height = rgb.shape[2] * factor, rgb.shape[1] * factor
    legend_height = LEGEND_LINE_HEIGHT * (len(map_format.names) + 1)
    canvas = Image.new(
        "RGB", (2 * (width + MARGIN) + LEGEND_WIDTH, max(height, legend_height)), "white"
    )
    for index, pixels in enumerate((rgb.transpose(1, 2, 0), palette[numbers.astype(np.uint8)])):
        image = Image.fromarray(np.ascontiguousarray(pixels))
        canvas.paste(
            image.resize((width, height), Image.Resampling.NEAREST), (index * (width + MARGIN), 0)
        )
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(14)
    left = 2 * (width + MARGIN)
    entries = zip(map_format.values, map_format.names, map_format.colors, strict=True)
    for index, (value, name, color) in enumerate(entries):
        top = MARGIN + LEGEND_LINE_HEIGHT * index
        draw.rectangle((left, top, left + 14, top + 14), color, "black")
        draw.text((left + 22, top - 1), f"{value}  {name}", "black", font)
    # Pillow does not report a short write to a file, so the caller writes the bytes.
    buffer = io.BytesIO()
    canvas.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()

"""Class probabilities for a scene of any size, from overlapping tiles.

The tile grid and the blend weights are symmetric about the scene's center, and each axis is laid
out from its length alone. So a model that is exact on a tile is exact on the scene.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Size, Window
from lit_rotinv.io.strips import STRIP_ROWS, RowBuffer
from lit_rotinv.models.checkpoint import NormalizedModel

READ_ROWS = 256
# The least overlap of tiles that are larger than the training crops.
OVERLAP = 32


class TileSpan(NamedTuple):
    """Extent of one tile along an axis.

    Attributes:
        start: The first pixel that it covers.
        stop: The end of the pixels that it covers.
        weights: The blend weights, of shape (stop - start,).
        leading_padding: The pixels of the tile before `start`.
    """

    start: int
    stop: int
    weights: Tensor
    leading_padding: int


@dataclass(frozen=True)
class Tiler:
    """Square tiles with Hann blending.

    Attributes:
        tile_size: The largest side of a tile.
        overlap: The least overlap in pixels; tiles shrink so as to exceed it little. If None,
            tiles keep their size and overlap by at least a quarter.
        stride: Tile sizes are multiples of this.
    """

    tile_size: int
    overlap: int | None = None
    stride: int = 32

    def __post_init__(self) -> None:
        if self.tile_size < self.stride or self.tile_size % self.stride:
            raise InputError(f"tile must be a multiple of {self.stride}, got {self.tile_size}")

    @classmethod
    def from_model(cls, model: NormalizedModel, tile_size: int | None = None) -> Self:
        """Return the tiler that a run stores, or one of `tile_size`."""
        info = model.data
        if tile_size:
            overlap = OVERLAP if tile_size > info.crop_size else None
            return cls(tile_size, overlap, model.spec.stride)
        return cls(info.tile_size or info.crop_size, info.tile_overlap, model.spec.stride)

    def compute_offsets(self, length: int) -> tuple[int, list[int]]:
        """Return the tile size and offsets along an axis. Only one under `stride` is padded."""
        stride = self.stride
        if length < stride:
            return stride, sorted({(length - stride) // 2, (length - stride + 1) // 2})
        size = min(self.tile_size, length // stride * stride)
        if size == length:
            return size, [0]
        overlap = size // 4 if self.overlap is None else min(self.overlap, size // 4)
        count = 1 + math.ceil((length - size) / (size - overlap))
        # A middle tile cannot be centered on an odd length.
        count += count % 2 and length % 2
        if self.overlap is not None:
            size = stride * math.ceil((length + (count - 1) * overlap) / (count * stride))
        first_half = [i * (length - size) // (count - 1) for i in range((count + 1) // 2)]
        return size, sorted({*first_half, *(length - size - offset for offset in first_half)})

    def _select_spans(self, size: Size, region: Window) -> list[list[TileSpan]]:
        return [
            [
                span
                for span in _compute_spans(self, length)
                if span.stop > start and span.start < stop
            ]
            for length, (start, stop) in zip(size, region.to_ranges(), strict=True)
        ]

    def read_tiles(
        self, read: Callable[[Window], Tensor], size: Size, region: Window
    ) -> Iterator[tuple[Window, Tensor]]:
        """Yield the window and pixels of each tile that overlaps `region`, in row-major order.

        Args:
            read: Returns (bands, height, width) for a window. Each row is read once.
            size: The size of the whole scene.
            region: The pixels to predict.
        """
        rows, columns = self._select_spans(size, region)
        left = columns[0].start
        extent = Window.from_bounds(left, rows[0].start, columns[-1].stop, rows[-1].stop)
        buffer = RowBuffer(map(read, extent.split(READ_ROWS, size[1])), extent.top)
        for row in rows:
            strip = buffer.read_rows(row.start, row.stop)
            for column in columns:
                tile = strip[:, :, column.start - left : column.stop - left]
                padding = [
                    amount
                    for span in (column, row)
                    for amount in (
                        span.leading_padding,
                        -(span.leading_padding + span.stop - span.start) % self.stride,
                    )
                ]
                window = Window.from_bounds(column.start, row.start, column.stop, row.stop)
                yield window, F.pad(tile, padding, "replicate") if any(padding) else tile

    def blend(
        self, outputs: Iterator[Tensor], size: Size, region: Window, num_classes: int
    ) -> Iterator[Tensor]:
        """Yield the (classes, rows, width) strips of `region`, from the outputs for `read_tiles`.

        An output is (classes, tile height, tile width), or (1, 1, 1) NaN for a skipped tile.
        """
        rows, columns = self._select_spans(size, region)
        left = columns[0].start
        ends = [row.start for row in rows[1:]] + [rows[-1].stop]
        unfinished: Tensor | None = None
        for row, end in zip(rows, ends, strict=True):
            height = row.stop - row.start
            total: Tensor | None = None
            for column in columns:
                output = next(outputs)
                if total is None:
                    total = output.new_zeros(num_classes, height, columns[-1].stop - left)
                if output.shape[1] > 1:
                    extent = (height, column.stop - column.start)
                    output = output[
                        Window(row.leading_padding, column.leading_padding, *extent).slices
                    ]
                weights = column.weights.to(output.dtype).to(output.device)
                total[:, :, column.start - left : column.stop - left].addcmul_(output, weights)
            assert total is not None
            total.mul_(row.weights.to(total.dtype).to(total.device)[:, None])
            if unfinished is not None:
                total[:, : unfinished.shape[1]] += unfinished
            unfinished = total[:, end - row.start :].clone()
            origin = Window(row.start, left, end - row.start, total.shape[2])
            finished = origin.intersect(region)
            # Copies, so that the caller holds no view while the next row of tiles is allocated.
            for window in finished.split(STRIP_ROWS, size[1]) if finished.area else []:
                yield total[window.relative_to(origin).slices].clone()


@lru_cache(maxsize=16)
def _compute_spans(tiler: Tiler, length: int) -> list[TileSpan]:
    size, offsets = tiler.compute_offsets(length)
    # Hann window: the weight approaches 0 at the border, where the receptive field is truncated.
    window = torch.sin(math.pi * (torch.arange(size, dtype=torch.float64) + 0.5) / size) ** 2
    total = torch.zeros(length, dtype=torch.float64)
    spans = []
    for offset in offsets:
        start = max(offset, 0)
        stop = min(offset + size, length)
        spans.append(TileSpan(start, stop, window[start - offset : stop - offset], start - offset))
        total[start:stop] += spans[-1].weights
    return [span._replace(weights=span.weights / total[span.start : span.stop]) for span in spans]

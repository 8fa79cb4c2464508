"""Anti-aliased bilinear resizing of windows and of streams of (bands, rows, width) strips."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lit_rotinv.io.grid import Size, Window

STRIP_ROWS = 128
# An output pixel is nodata if less than this fraction of its filter covers valid pixels.
MIN_VALID_WEIGHT = 1e-3


class RowBuffer:
    """Row ranges of a stream of strips. A range must not start before the previous one."""

    def __init__(self, strips: Iterable[Tensor], start: int = 0) -> None:
        self.strips = iter(strips)
        self.buffer: list[Tensor] = []
        self.start = start
        self.stop = start

    def read_rows(self, start: int, stop: int) -> Tensor:
        """Return rows `start` to `stop`, and discard those before `start`."""
        while self.stop < stop:
            self.buffer.append(next(self.strips))
            self.stop += self.buffer[-1].shape[1]
        rows = self.buffer[0] if len(self.buffer) == 1 else torch.cat(self.buffer, 1)
        self.buffer = [rows[:, start - self.start :]]
        self.start = start
        return self.buffer[0][:, : stop - start]


def _compute_taps(start: int, count: int, input_length: int, length: int) -> tuple[Tensor, Tensor]:
    """Return the input indices and weights, each (count, taps), of output pixels from `start`."""
    ratio = input_length / length
    filter_radius = max(ratio, 1.0)
    centers = (torch.arange(start, start + count, dtype=torch.float64)[:, None] + 0.5) * ratio
    indices = (centers - filter_radius + 0.5).floor() + torch.arange(math.ceil(2 * filter_radius))
    weights = (1 - (indices + 0.5 - centers).abs() / filter_radius).relu()
    weights = weights * ((indices >= 0) & (indices < input_length))
    return indices.long().clamp(0, input_length - 1), weights / weights.sum(1, keepdim=True)


def get_input_window(window: Window, input_size: Size, output_size: Size) -> Window:
    """Return the input pixels that the output `window` depends on."""
    if input_size == output_size:
        return window
    rows = _compute_taps(window.top, window.height, input_size[0], output_size[0])[0]
    columns = _compute_taps(window.left, window.width, input_size[1], output_size[1])[0]
    bounds = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    return Window.from_bounds(*map(int, bounds))


def resize_window(pixels: Tensor, window: Window, input_size: Size, output_size: Size) -> Tensor:
    """Return `window` of the resized image. The filter is symmetric, and skips NaN.

    Args:
        pixels: The (bands, height, width) values of `get_input_window(window, ...)`.
        window: The output pixels to compute.
        input_size: The size of the whole image.
        output_size: The size of the whole resized image.
    """
    taps = [
        _compute_taps(window[axis], window.size[axis], input_size[axis], output_size[axis])
        for axis in range(2)
    ]

    def apply_filter(values: Tensor) -> Tensor:
        # Gathering columns is slower than gathering rows, so it is done on the smaller array.
        for axis in (1, 2) if output_size[0] < input_size[0] else (2, 1):
            indices, weights = taps[axis - 1]
            indices = (indices - indices.min()).to(values.device)
            weights = weights.to(values.dtype).to(values.device)
            total = None
            for index, weight in zip(indices.T, weights.T, strict=True):
                term = values.index_select(axis, index).mul_(
                    weight[:, None] if axis == 1 else weight
                )
                total = term if total is None else total.add_(term)
            assert total is not None
            values = total
        return values

    missing = pixels[:1].isnan()
    if not missing.any():
        return apply_filter(pixels)
    valid_weight = apply_filter((~missing).to(pixels.dtype))
    total = apply_filter(pixels.nan_to_num())
    return torch.where(valid_weight > MIN_VALID_WEIGHT, total / valid_weight, torch.nan)


def resize_strips(
    strips: Iterable[Tensor], input_size: Size, output_size: Size, window: Window | None = None
) -> Iterator[Tensor]:
    """Yield strips of `window` of the resized image, from strips of its `get_input_window`."""
    if input_size == output_size:
        yield from strips
        return
    window = window or Window(0, 0, *output_size)
    buffer = RowBuffer(strips, get_input_window(window, input_size, output_size).top)
    row_count = max(1, round(STRIP_ROWS / max(input_size[0] / output_size[0], 1)))
    for strip in window.split(row_count, output_size[1]):
        rows = get_input_window(strip, input_size, output_size)
        yield resize_window(buffer.read_rows(rows.top, rows.bottom), strip, input_size, output_size)

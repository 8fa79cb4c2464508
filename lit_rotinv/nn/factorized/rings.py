"""Isotropic convolution as ring sums and a 1×1 convolution."""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from lit_rotinv.nn.bases import ring_indicators
from lit_rotinv.nn.factorized.base import FactorizedConv, allocate_output

# Target size of one chunk's ring sums, so that they stay in the cache.
CHUNK_BYTES = 4 << 20
# Every chunk reads the whole matrix, which this many pixels amortize.
MIN_CHUNK_PIXELS = 1024


class RingSumConv(FactorizedConv):
    """Convolution by `weight` (out_channels, in_channels, ring_count), one value per ring.

    Args:
        size: Odd kernel size.
        zero_mean: If True, `weight` omits the center, which follows from the other rings.

    Attributes:
        tap_indices: For each ring, the index of one of its taps in the flattened kernel.
    """

    def __init__(self, size: int, zero_mean: bool) -> None:
        self.size = size
        self.zero_mean = zero_mean
        radius = size // 2
        # Each ring's taps as (row offset, column offset). A row offset stands for both its signs.
        rings: dict[int, list[tuple[int, int]]] = {}
        for row, column in product(range(radius + 1), range(-radius, radius + 1)):
            rings.setdefault(row**2 + column**2, []).append((row, column))
        self.rings = [rings[squared_radius] for squared_radius in sorted(rings)][zero_mean:]
        self.tap_indices = [
            (radius + row) * size + radius + column for (row, column), *_ in self.rings
        ]

    def build_kernel(self, weight: Tensor) -> Tensor:
        filters = ring_indicators(self.size).to(weight)
        if self.zero_mean:
            filters = filters[1:] - filters[1:].sum((1, 2), keepdim=True) * filters[0]
        return torch.tensordot(weight, filters, 1)

    def build_matrix(self, weight: Tensor, adjoint: bool) -> Tensor:
        return (weight.transpose(0, 1) if adjoint else weight).mT.flatten(1)[:, :, None, None]

    def estimate_cost(
        self, shape: torch.Size, out_channels: int, multiply_add_cost: float
    ) -> float:
        batch_size, channels, height, width = shape
        pixel_count = batch_size * height * width
        weight_count = channels * out_channels * len(self.rings)
        return (
            1.2e6
            + (1.3e4 + 2.8 * pixel_count) * self.size**2
            + (2.4 + 0.095 * self.size**2) * pixel_count * (channels + out_channels)
            + (9 + 1.4 * multiply_add_cost * pixel_count) * weight_count
        )

    def convolve(
        self, x: Tensor, matrix: Tensor, cotangent: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        _, channels, height, width = x.shape
        radius = self.size // 2
        row_bytes = width * matrix.shape[1] * x.element_size()
        max_rows = max(1, CHUNK_BYTES // row_bytes, MIN_CHUNK_PIXELS // width)
        image_count = _compute_even_split(len(x), max(1, max_rows // height))
        row_count = _compute_even_split(height, max_rows)
        padded = x.new_zeros(image_count, row_count + 2 * radius, width + 2 * radius, channels)
        row_sums = x.new_empty(radius, image_count, row_count, width + 2 * radius, channels)
        ring_sums = x.new_empty(image_count, row_count, width, len(self.rings), channels)
        output = allocate_output(x, len(matrix))
        # A sum over many chunks is inaccurate in half precision.
        sum_dtype = torch.promote_types(matrix.dtype, torch.float32)
        grad_matrix = None if cotangent is None else torch.zeros_like(matrix, dtype=sum_dtype)
        matrix = matrix.to(x.dtype, memory_format=torch.channels_last)
        for image, row in product(range(0, len(x), image_count), range(0, height, row_count)):
            images = slice(image, image + image_count)
            rows = slice(row, row + row_count)
            chunk_size = min(image_count, len(x) - image)
            _load_strip(padded[:chunk_size], x[images], row - radius, radius)
            self._sum_rings(padded[:chunk_size], row_sums[:, :chunk_size], ring_sums[:chunk_size])
            responses = ring_sums[:chunk_size, : height - row].flatten(3).movedim(-1, 1)
            # Dilation does not change a 1×1 kernel. It selects oneDNN for small inputs too.
            output[images, :, rows] = F.conv2d(responses, matrix, dilation=2)
            if cotangent is not None and grad_matrix is not None:
                chunk = _move_channels_last(cotangent[images, :, rows]).movedim(-1, 1)
                grad_matrix += conv2d_weight(responses, matrix.shape, chunk, dilation=2)
        return output, grad_matrix

    def _sum_rings(self, padded: Tensor, row_sums: Tensor, ring_sums: Tensor) -> None:
        """Write `ring_sums` (N, H, W, ring_count, C) of the channels-last images `padded`."""
        _, height, width = ring_sums.shape[:3]
        radius = self.size // 2
        # The rows above and below are added first, since several rings share each such sum.
        planes = [padded.narrow(1, radius, height)]
        for offset, plane in enumerate(row_sums, 1):
            above = padded.narrow(1, radius - offset, height)
            below = padded.narrow(1, radius + offset, height)
            planes.append(torch.add(above, below, out=plane))
        center = planes[0].narrow(2, radius, width)
        for taps, ring_sum in zip(self.rings, ring_sums.unbind(3), strict=True):
            terms = [planes[row].narrow(2, radius + column, width) for row, column in taps]
            if len(terms) == 1:
                ring_sum.copy_(center)
                continue
            torch.add(terms[0], terms[1], out=ring_sum)
            for term in terms[2:]:
                ring_sum.add_(term)
            if self.zero_mean:
                ring_sum.sub_(center, alpha=sum(2 if row else 1 for row, _ in taps))


def _compute_even_split(length: int, max_size: int) -> int:
    """Return the smallest chunk size that splits `length` into as few chunks as `max_size` does."""
    return math.ceil(length / math.ceil(length / max_size))


def _move_channels_last(x: Tensor) -> Tensor:
    """Return (N, C, H, W) as (N, H, W, C) with a channel stride of 1."""
    if x.stride(1) == 1:
        return x.movedim(1, -1)
    # A channel shuffle of one long pixel is a blocked transposition. `contiguous` is four times
    # slower where H × W is a power of 2, since all channels then map to the same cache set.
    pixel = x.reshape(len(x), 1, 1, -1).movedim(-1, 1)
    return F.channel_shuffle(pixel, x.shape[1]).view(len(x), *x.shape[2:], -1)


def _load_strip(padded: Tensor, images: Tensor, first_row: int, margin: int) -> None:
    """Copy rows of `images` from `first_row` into `padded` (N, H, W, C), with zeros outside."""
    source = _move_channels_last(images[:, :, max(first_row, 0) : first_row + padded.shape[1]])
    start = max(-first_row, 0)
    stop = start + source.shape[1]
    padded[:, :start] = 0
    padded[:, start:stop, margin : margin + source.shape[2]] = source
    padded[:, stop:] = 0

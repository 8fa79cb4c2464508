"""Group convolution through a DFT along the rotation axis.

Each orientation is filtered with the harmonic basis rotated to that orientation. The remaining
channel mixing depends only on relative rotations. It is a circular correlation, which the DFT
turns into one small matrix product per frequency.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_rotinv.nn.constants import get_constant
from lit_rotinv.nn.factorized.base import FactorizedConv, allocate_output

# Target number of pixels per matrix product: one row each of several images.
ROW_PIXELS = 256
# A chunk has one lane of images per thread, each with a copy of the matrix if that is at most this
# large. The threads split every operation by lane, so data stays in one core's cache.
MAX_REPLICATED_BYTES = 1 << 20


def _make_dft(size: int, like: Tensor) -> Tensor:
    """Return the orthonormal real DFT matrix. Its rows are (DC, Nyquist), then (cos, sin) pairs."""
    samples = torch.arange(size, dtype=torch.float64, device=like.device)
    angles = math.tau / size * samples[: size // 2, None] * samples
    rows = torch.stack([angles.cos(), angles.sin()], 1).flatten(0, 1)
    rows[1] = torch.cos(math.pi * samples)
    return (rows / rows.norm(dim=1, keepdim=True)).to(like.dtype)


def _make_block_dft(size: int, like: Tensor) -> Tensor:
    """Return the map from circular taps to 2×2 frequency blocks: (size / 2, 2, 2, size)."""
    pairs = _make_dft(size, like).unflatten(0, (-1, 2))
    return torch.stack([pairs @ pairs.roll(-shift, 2).mT for shift in range(size)], 3)


@dataclass(frozen=True)
class SpectralGroupConv(FactorizedConv):
    """Convolution by `weight` (out_fields, order, in_fields, filter_count).

    Attributes:
        rotations: Number of rotations. The group has one coset of them, or two with reflections.
        relative_indices: The index of g⁻¹h at [g, h], of shape (order, order).
        steering: Steering matrices, of shape (order, filter_count, filter_count).
        rotated_basis: The basis under each element, of shape (order, filter_count, k, k).
    """

    rotations: int
    relative_indices: Tensor
    steering: Tensor
    rotated_basis: Tensor

    def build_kernel(self, weight: Tensor) -> Tensor:
        # Advanced indexing has a slower backward pass.
        permuted = weight.index_select(1, self.relative_indices.flatten())
        permuted = permuted.unflatten(1, self.relative_indices.shape).transpose(0, 1)
        kernels = permuted.flatten(1, 3) @ self.rotated_basis.flatten(2)
        return kernels.view(len(kernels) * len(weight), -1, *self.rotated_basis.shape[2:])

    def build_matrix(self, weight: Tensor, adjoint: bool) -> Tensor:
        """Return one matrix per frequency: (rotations / 2, 2 × out, 2 × in × filter_count)."""
        rotations = self.rotations
        dtype = torch.promote_types(weight.dtype, torch.float32)
        steering = self.steering.to(dtype)
        # Axes: relative rotation, output coset, input coset, output field, input field, filter.
        indices = self.relative_indices[::rotations].unflatten(1, (-1, rotations)).movedim(2, 0)
        taps = weight.to(dtype).transpose(0, 1).index_select(0, indices.flatten())
        # The adjoint correlates with the basis rotated by 180°, in the frame of the output.
        shifts = torch.arange(rotations, device=weight.device)
        frames = steering[rotations // 2, None] if adjoint else steering[-shifts % rotations]
        transforms = steering[::rotations] @ frames[:, None]
        taps = taps.view(*indices.shape[:2], -1, taps.shape[-1]) @ transforms
        block_dft = get_constant(_make_block_dft, rotations, like=taps)
        blocks = (block_dft.flatten(0, 2) @ taps.flatten(1)).view(
            *block_dft.shape[:3], *indices.shape[1:], len(weight), *weight.shape[2:]
        )
        order = (0, 2, 4, 6, 1, 3, 5, 7) if adjoint else (0, 1, 3, 5, 2, 4, 6, 7)
        return blocks.permute(order).flatten(4).flatten(1, 3)

    def estimate_cost(
        self, shape: torch.Size, out_channels: int, multiply_add_cost: float
    ) -> float:
        # This form computes in float32 under autocast too, so `multiply_add_cost` does not apply.
        batch_size, channels, height, width = shape
        _, filter_count, size, _ = self.rotated_basis.shape
        pixel_count = batch_size * height * width
        row_count = height * math.ceil(batch_size * width / (2 * ROW_PIXELS))
        weight_count = channels * out_channels * filter_count / self.rotations
        cost_per_value = 4.5 + filter_count * (0.68 + 0.015 * size**2)
        return (
            1.7e6
            + (5.5e4 + 87 * filter_count * (channels + out_channels)) * row_count
            + cost_per_value * pixel_count * (channels + out_channels)
            + (25 + 0.049 * pixel_count) * weight_count
        )

    def convolve(
        self, x: Tensor, matrix: Tensor, cotangent: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        batch_size, _, _, width = x.shape
        output = allocate_output(x, len(matrix) * matrix.shape[1])
        grad_matrix = None if cotangent is None else torch.zeros_like(matrix)
        max_lanes = torch.get_num_threads() if matrix.nbytes <= MAX_REPLICATED_BYTES else 1
        chunk_count = math.ceil(batch_size * width / (max_lanes * ROW_PIXELS))
        chunk_size = max_lanes * math.ceil(batch_size / (max_lanes * chunk_count))
        for start in range(0, batch_size, chunk_size):
            images = slice(start, start + chunk_size)
            lane_count = math.gcd(len(x[images]), max_lanes)
            cotangent_rows = None
            if cotangent is not None:
                cotangent_rows = self._split_rows(cotangent[images], lane_count)
            self._convolve_rows(
                self._split_rows(x[images], lane_count),
                self._split_rows(output[images], lane_count),
                matrix,
                cotangent_rows,
                grad_matrix,
            )
        return output, grad_matrix

    def _split_rows(self, x: Tensor, lane_count: int) -> Tensor:
        """View (N, C, H, W) as (H, lanes, rotations, cosets, fields, W, N / lanes)."""
        coset_count = len(self.steering) // self.rotations
        fields = x.unflatten(1, (coset_count, self.rotations, -1)).unflatten(0, (lane_count, -1))
        return fields.permute(5, 0, 3, 2, 4, 6, 1)

    def _convolve_rows(
        self,
        rows: Tensor,
        output_rows: Tensor,
        matrix: Tensor,
        cotangent_rows: Tensor | None,
        grad_matrix: Tensor | None,
    ) -> None:
        """Write `output_rows` and add to `grad_matrix`. The rows are as from `_split_rows`."""
        # Copies are fastest with the longer of the width and the image axis innermost.
        width_axis = -2
        if rows.shape[-2] > rows.shape[-1]:
            width_axis = -1
            rows = rows.mT
            output_rows = output_rows.mT
            cotangent_rows = None if cotangent_rows is None else cotangent_rows.mT
        height, lane_count, rotations, coset_count, field_count = rows.shape[:5]
        _, filter_count, size, _ = self.rotated_basis.shape
        radius = size // 2
        pixel_count = rows.shape[-2:].numel()
        # The operands of each step have the lanes as their leading axis, and the pixels last.
        filters = self.rotated_basis[:rotations].to(matrix.dtype)
        filters = filters.repeat_interleave(coset_count * field_count, 0).repeat(
            lane_count, 1, 1, 1
        )
        rolled_filters = [filters.roll(slot, 2).flatten(2) for slot in range(size)]
        dft = get_constant(_make_dft, rotations, like=matrix).expand(lane_count, -1, -1)
        matrices = matrix.expand(lane_count, -1, -1, -1).flatten(0, 1)
        grad_matrices = None if grad_matrix is None else torch.zeros_like(matrices)

        padded_shape = list(rows.shape[1:])
        padded_shape[width_axis] += 2 * radius
        padded_row = matrix.new_zeros(padded_shape)
        interior = padded_row.narrow(width_axis, radius, rows.shape[width_axis])
        shifted_rows = padded_row.flatten(0, 3).unfold(width_axis, size, 1).movedim(-1, 1)
        # A circular buffer of `size` rows, each at every horizontal shift. Row i is in slot
        # (i + radius) % size, and the filters are rolled to match.
        patches = matrix.new_zeros(len(shifted_rows), size * size, pixel_count)
        slots = patches.view(-1, size, *shifted_rows.shape[1:]).unbind(1)
        responses = matrix.new_empty(len(patches), filter_count, pixel_count)
        spectrum = matrix.new_empty(len(matrices), matrix.shape[2], pixel_count)
        output_row = matrix.new_empty(output_rows.shape[1:])
        output_spectrum = matrix.new_empty(len(matrices), matrix.shape[1], pixel_count)
        # Views with the rotations, or their frequencies, as the matrix rows.
        response_matrix, spectrum_matrix, output_matrix, output_spectrum_matrix = (
            buffer.view(lane_count, rotations, -1)
            for buffer in (responses, spectrum, output_row, output_spectrum)
        )
        for row in range(-radius, height):
            slot = slots[(row + 2 * radius) % size]
            if row + radius < height:
                interior.copy_(rows[row + radius])
                slot.copy_(shifted_rows)
            else:
                slot.zero_()
            if row < 0:
                continue
            torch.bmm(rolled_filters[row % size], patches, out=responses)
            torch.bmm(dft, response_matrix, out=spectrum_matrix)
            torch.bmm(matrices, spectrum, out=output_spectrum)
            torch.bmm(dft.mT, output_spectrum_matrix, out=output_matrix)
            output_rows[row].copy_(output_row)
            if cotangent_rows is not None and grad_matrices is not None:
                output_row.copy_(cotangent_rows[row])
                torch.bmm(dft, output_matrix, out=output_spectrum_matrix)
                grad_matrices.baddbmm_(output_spectrum, spectrum.mT)
        if grad_matrix is not None and grad_matrices is not None:
            grad_matrix += grad_matrices.view(lane_count, *matrix.shape).sum(0)

"""Group convolutions for N rotations, with optional reflections, on the harmonic basis.

A feature map is an ordinary (batch, orientations × fields, height, width) tensor: all fields of
the first orientation, then all of the second, and so on. Rotating the image rotates the map and
permutes the orientations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.nn import bases
from lit_rotinv.nn.batch_norm import normalize_fields
from lit_rotinv.nn.constants import get_constant
from lit_rotinv.nn.factorized.spectral import SpectralGroupConv


@dataclass(frozen=True)
class Group:
    """The cyclic or dihedral group that a layer is equivariant to.

    Args:
        rotations: Number of equally spaced rotations.
        reflections: If True, the group also has their reflections.

    Raises:
        ValueError: If `rotations` is not a positive multiple of 4.
    """

    rotations: int = 8
    reflections: bool = False

    def __post_init__(self) -> None:
        if self.rotations < 4 or self.rotations % 4:
            raise ValueError(f"rotations must be a positive multiple of 4, got {self.rotations}")

    @property
    def order(self) -> int:
        """The number of group elements."""
        return self.rotations * (2 if self.reflections else 1)

    def compute_relative_indices(self) -> Tensor:
        """Return the index of g⁻¹h at [g, h], of shape (order, order).

        Element m · rotations + r is m reflections followed by r rotations.
        """
        index = torch.arange(self.order)
        reflection = index // self.rotations
        rotation = index % self.rotations
        relative_rotation = (
            (rotation - rotation[:, None]) * (1 - 2 * reflection[:, None]) % self.rotations
        )
        return (reflection ^ reflection[:, None]) * self.rotations + relative_rotation

    def compute_steering_matrices(self, harmonics: Sequence[tuple[int, int]]) -> Tensor:
        """Express each transformed harmonic filter as a linear combination of the filters.

        Args:
            harmonics: (ring, angular frequency) pairs.

        Returns:
            One matrix per group element, of shape (order, filter_count, filter_count).
        """
        matrices = []
        for element in range(self.order):
            reflection, rotation = divmod(element, self.rotations)
            blocks = []
            for _, k in harmonics:
                angle = 2 * math.pi * k * rotation / self.rotations
                sign = 1 - 2 * reflection
                cos = math.cos(angle)
                sin = math.sin(angle)
                block = [[cos, sin], [-sign * sin, sign * cos]] if k else [[1.0]]
                blocks.append(torch.tensor(block, dtype=torch.float64))
            matrices.append(torch.block_diag(*blocks))
        return torch.stack(matrices)


class GroupConv2d(nn.Module):
    """An equivariant convolution that keeps the spatial size.

    Maps (N, order × in_fields, H, W) to (N, order × out_fields, H, W). It has no bias: follow it
    with `GroupBatchNorm2d`.

    Args:
        in_fields: Number of input fields.
        out_fields: Number of output fields.
        kernel_size: Size of the square kernel.
        group: Symmetry group.

    Raises:
        ValueError: If `kernel_size` is even.

    >>> GroupConv2d(2, 3, 5, Group(8))(torch.zeros(1, 16, 9, 9)).shape
    torch.Size([1, 24, 9, 9])
    """

    is_lifting = False
    relative_indices: Tensor
    steering: Tensor
    rotated_basis: Tensor

    def __init__(self, in_fields: int, out_fields: int, kernel_size: int, group: Group) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        # Higher frequencies would alias between the group's rotations.
        max_frequency = group.rotations // 2
        filters = bases.harmonic_filters(kernel_size, max_frequency)
        steering = group.compute_steering_matrices(bases.list_harmonics(kernel_size, max_frequency))
        relative = group.compute_relative_indices()
        if self.is_lifting:
            relative = torch.zeros_like(relative[:, :1])
        self.group = group
        self.in_channels = in_fields * relative.shape[1]
        self.out_channels = out_fields * group.order
        rotated = torch.tensordot(steering, filters, 1)
        dtype = torch.get_default_dtype()
        self.register_buffer("relative_indices", relative, persistent=False)
        self.register_buffer("steering", steering.to(dtype), persistent=False)
        self.register_buffer("rotated_basis", rotated.to(dtype), persistent=False)
        shape = (out_fields, relative.shape[1], in_fields, len(filters))
        self.coefficients = nn.Parameter(torch.randn(shape) * math.prod(shape[1:]) ** -0.5)

    @property
    def weight(self) -> Tensor:
        """The effective kernel, shaped like the weight of `nn.Conv2d`."""
        return self._get_factorization().build_kernel(self.coefficients)

    def forward(self, x: Tensor) -> Tensor:
        size = self.rotated_basis.shape[-1]
        if not self.is_lifting and self._get_factorization().is_faster(x, self.out_channels, size):
            return self.forward_factorized(x)
        return self.forward_dense(x)

    def forward_dense(self, x: Tensor) -> Tensor:
        """Compute `forward` by building the kernel and convolving."""
        kernel = self.weight
        if self.is_lifting:
            # This makes the output channels-last, even for one-channel images.
            kernel = (
                kernel.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
            )
        return F.conv2d(x, kernel, padding=kernel.shape[-1] // 2)

    def forward_factorized(self, x: Tensor) -> Tensor:
        """Compute `forward` with one matrix product per frequency of the rotation axis."""
        return self._get_factorization()(x, self.coefficients)

    def _get_factorization(self) -> SpectralGroupConv:
        # Not stored, since `Module.to` replaces the buffers.
        return SpectralGroupConv(
            self.group.rotations, self.relative_indices, self.steering, self.rotated_basis
        )


class LiftingConv2d(GroupConv2d):
    """The first layer of a group network, from image channels to fields.

    Maps (N, in_fields, H, W) to (N, order × out_fields, H, W). The arguments are those of
    `GroupConv2d`, with `in_fields` the number of image channels.
    """

    is_lifting = True


class GroupReadout(nn.Module):
    """A group convolution evaluated at the center, with a kernel that covers the inscribed disc.

    Maps (N, order × in_fields, H, W) to (N, order × out_fields, 1, 1). Unlike average pooling, it
    is sensitive to position.

    Args:
        in_fields: Number of input fields.
        out_fields: Number of output fields.
        group: Symmetry group.
        rings: Number of rings in the harmonic basis, which is scaled to the feature map.
    """

    steering: Tensor
    product_indices: Tensor

    def __init__(self, in_fields: int, out_fields: int, group: Group, rings: int = 5) -> None:
        super().__init__()
        self.group = group
        self.rings = rings
        self.harmonics = tuple(
            (ring, k) for ring in range(rings) for k in range(min(2 * ring + 1, 4) + 1)
        )
        steering = group.compute_steering_matrices(self.harmonics)
        self.register_buffer("steering", steering.to(torch.get_default_dtype()), persistent=False)
        self.register_buffer(
            "product_indices", group.compute_relative_indices().argsort(1), persistent=False
        )
        self.mix = nn.Linear(group.order * in_fields * steering.shape[1], out_fields, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        filters = get_constant(
            bases.make_disc_harmonics, *x.shape[2:], self.harmonics, like=self.steering
        )
        pixels = x.flatten(2).transpose(1, 2)
        responses = (filters.flatten(1) @ pixels).unflatten(2, (self.group.order, -1))
        # Steering the responses by the input orientation and the weights by the relative one is
        # cheaper than steering every pair of orientations.
        steered = (self.steering @ responses.transpose(1, 2)).flatten(2)
        weight = self.mix.weight.unflatten(1, (len(filters), self.group.order, -1))
        weight = (self.steering @ weight.transpose(1, 2)).flatten(1)
        permuted = steered.index_select(1, self.product_indices.flatten())
        permuted = permuted.unflatten(1, self.product_indices.shape).flatten(2)
        return F.linear(permuted, weight).flatten(1)[:, :, None, None]


class GroupBatchNorm2d(nn.Module):
    """Batch norm whose statistics and parameters are shared by a field's orientations.

    Input and output have shape (N, order × fields, H, W).

    Args:
        fields: Number of fields.
        group: Symmetry group.
    """

    def __init__(self, fields: int, group: Group) -> None:
        super().__init__()
        self.order = group.order
        self.norm = nn.BatchNorm2d(fields)

    def forward(self, x: Tensor) -> Tensor:
        return normalize_fields(x, self.norm, self.order)


class GroupPool(nn.Module):
    """Reduce each field over its orientations: (N, order × fields, H, W) → (N, fields, H, W).

    Args:
        group: Symmetry group.
        reduce: "max" or "mean".

    Raises:
        ValueError: If `reduce` is unknown.
    """

    def __init__(self, group: Group, reduce: str = "max") -> None:
        super().__init__()
        if reduce not in ("max", "mean"):
            raise ValueError(f"reduce must be 'max' or 'mean', got {reduce!r}")
        self.order = group.order
        self.reduce = reduce

    def forward(self, x: Tensor) -> Tensor:
        orientations = x.movedim(1, -1).unflatten(-1, (self.order, -1))
        pooled: Tensor = orientations.amax(-2) if self.reduce == "max" else orientations.mean(-2)
        return pooled.movedim(-1, 1)


def concatenate_fields(maps: list[Tensor], order: int) -> Tensor:
    """Concatenate group feature maps along their fields.

    Args:
        maps: Tensors of shape (N, order × fields, H, W), where only `fields` may differ.
        order: Number of orientations.

    Returns:
        Tensor of shape (N, order × total fields, H, W).
    """
    fields = [x.movedim(1, -1).unflatten(-1, (order, -1)) for x in maps]
    return torch.cat(fields, -1).flatten(-2).movedim(-1, 1)

"""The fixed filters that a convolution's learned coefficients combine."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lit_rotinv.nn.constants import get_constant

# Dhar, Table 1. Each set has five scales, and each scale is used with the frequencies below.
SCHMID_SCALES = (
    (2.0, 4.0, 6.0, 8.0, 10.0),
    (0.58, 0.83, 1.68, 2.5, 4.18),
    (0.46, 0.66, 1.34, 2.0, 3.34),
    (0.35, 0.5, 1.01, 1.5, 2.51),
    (0.23, 0.33, 0.67, 1.0, 1.67),
    (0.12, 0.17, 0.34, 0.5, 0.84),
)
SCHMID_TAUS = ((1,), (1, 2), (1, 2, 3), (1, 2, 3), (1, 2, 3, 4))


def make_centered_coordinates(size: int, like: Tensor | None = None) -> Tensor:
    """Return the pixel coordinates of one axis, of shape (size,), with 0 at the center.

    Args:
        size: Length of the axis.
        like: Tensor whose dtype and device are used. Default: float64 on the CPU.
    """
    like = torch.empty(0, dtype=torch.float64) if like is None else like
    return torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2


def compute_squared_radius(size: int, like: Tensor | None = None) -> Tensor:
    """Return each pixel's squared distance from the center, of shape (size, size)."""
    squares = make_centered_coordinates(size, like).square()
    return squares[:, None] + squares


def _make_schmid_taus(like: Tensor) -> Tensor:
    return like.new_tensor([tau for taus in SCHMID_TAUS for tau in taus])


def schmid_filters(size: int, sigma: Tensor) -> Tensor:
    """Compute the Schmid filter bank (Dhar, equation 1).

    Args:
        size: Kernel size.
        sigma: Scale of each filter, of shape (13,).

    Returns:
        Filters with zero mean and unit L1 norm, of shape (13, size, size).
    """
    tau = get_constant(_make_schmid_taus, like=sigma)[:, None, None]
    sigma = sigma[:, None, None]
    squared_radius = get_constant(compute_squared_radius, size, like=sigma)
    filters = torch.cos(math.pi * tau * squared_radius.sqrt() / sigma) * torch.exp(
        -squared_radius / (2 * sigma**2)
    )
    filters = filters - filters.mean((1, 2), keepdim=True)
    return filters / filters.abs().sum((1, 2), keepdim=True)


def gaussian_derivatives(size: int, sigma: Tensor, order: int = 4) -> Tensor:
    """Compute 2D Gaussian derivatives (Dhar, equations 4.3 and 4.4).

    Args:
        size: Kernel size.
        sigma: Standard deviation in pixels, of shape (1,).
        order: Highest total_order derivative order.

    Returns:
        Filters with unit L2 norm, of shape ((order + 1)(order + 2) / 2, size, size).
    """
    x = make_centered_coordinates(size, sigma) / (sigma * math.sqrt(2))
    hermite = [torch.ones_like(x), 2 * x]
    for i in range(2, order + 1):
        hermite.append(2 * x * hermite[i - 1] - 2 * (i - 1) * hermite[i - 2])
    derivative = [(-1) ** m * h * torch.exp(-x * x) for m, h in enumerate(hermite)]
    filters = torch.stack(
        [
            torch.outer(derivative[y_order], derivative[total_order - y_order])
            for total_order in range(order + 1)
            for y_order in range(total_order + 1)
        ]
    )
    return normalize_filters(filters)


def ring_indicators(size: int) -> Tensor:
    """Compute one 0/1 filter per distinct radius. These span all isotropic kernels.

    Args:
        size: Kernel size.

    Returns:
        Float64 filters in order of increasing radius, of shape (ring_count, size, size).
    """
    squared_radius = compute_squared_radius(size)
    return (squared_radius == squared_radius.unique()[:, None, None]).double()


def list_harmonics(size: int, max_frequency: int) -> list[tuple[int, int]]:
    """List the (ring radius, angular frequency) pairs that a kernel samples without aliasing."""
    outer_ring = size // 2
    limits = [
        min(2 * ring, 2 if ring == outer_ring else 3, max_frequency)
        for ring in range(outer_ring + 1)
    ]
    return [(ring, k) for ring, limit in enumerate(limits) for k in range(limit + 1)]


def harmonic_filters(size: int, max_frequency: int) -> Tensor:
    """Compute Gaussian rings times cos(kφ) and, for k > 0, sin(kφ).

    A cosine and its sine share one scale, so any rotation of either is a linear combination of
    the two. The filters with k = 0 are isotropic.

    Args:
        size: Kernel size.
        max_frequency: Highest angular frequency k.

    Returns:
        Float64 filters in the order of `list_harmonics`, of shape (filter_count, size, size).
    """
    radius = compute_squared_radius(size).sqrt()
    angle = torch.atan2(-make_centered_coordinates(size)[:, None], make_centered_coordinates(size))
    filters = []
    for ring, k in list_harmonics(size, max_frequency):
        width = 0.005 if ring == 0 else 0.4 if ring == size // 2 else 0.6
        profile = torch.exp(-((radius - ring) ** 2) / (2 * width**2))
        if k == 0:
            filters.append(profile / profile.norm())
        else:
            profile = profile * (radius > 0)
            profile = profile * math.sqrt(2) / profile.norm()
            filters += [profile * torch.cos(k * angle), profile * torch.sin(k * angle)]
    return torch.stack(filters)


def make_disc_harmonics(
    height: int, width: int, pairs: Sequence[tuple[int, int]], like: Tensor
) -> Tensor:
    """Compute harmonic filters whose rings are scaled to a feature map's inscribed disc.

    Args:
        height: Height of the feature map.
        width: Width of the feature map.
        pairs: (ring index, angular frequency) pairs, sorted by ring.
        like: Tensor whose dtype and device are used.

    Returns:
        Filters of shape (filter_count, height, width).
    """
    y = -make_centered_coordinates(height, like)[:, None]
    x = make_centered_coordinates(width, like)
    spacing = (torch.minimum(y[0, 0], x[-1]) + 0.5) / (pairs[-1][0] + 1.5)
    radius = (x * x + y * y).sqrt() / spacing
    angle = torch.atan2(y, x)
    rings, frequencies, phases = like.new_tensor(
        [(ring, k, sine) for ring, k in pairs for sine in range(2 if k else 1)]
    ).T[..., None, None]
    profile = torch.exp(-((radius - rings - 0.5) ** 2) / (2 * 0.5**2)) / spacing**2
    # The angle is undefined at the center, so nonzero frequencies are attenuated there.
    profile = (
        profile * torch.where(frequencies > 0, radius.clamp_max(1), 1) / (2 * rings + 1).sqrt()
    )
    return profile * torch.cos(frequencies * angle - phases * math.pi / 2)


def normalize_filters(filters: Tensor) -> Tensor:
    """Scale each of `filters` (filter_count, size, size) to unit L2 norm."""
    return filters / filters.square().sum((1, 2), keepdim=True).sqrt()


class Basis(nn.Module):
    """A fixed bank of square filters. Calling the module returns them.

    Args:
        filters: Filters of shape (filter_count, size, size). They are not in the state dict.
    """

    filters: Tensor

    def __init__(self, filters: Tensor) -> None:
        super().__init__()
        self.register_buffer("filters", filters.to(torch.get_default_dtype()), persistent=False)

    def forward(self) -> Tensor:
        return self.filters


class LearnedScaleBasis(Basis):
    """A filter bank that is recomputed from learned values of σ at each call.

    Args:
        build_filters: Maps σ to filters of shape (filter_count, size, size).
        sigma: Initial values of σ.
    """

    def __init__(self, build_filters: Callable[[Tensor], Tensor], sigma: Tensor) -> None:
        super().__init__(build_filters(sigma))
        self.build_filters = build_filters
        self.log_sigma = nn.Parameter(sigma.log().to(torch.get_default_dtype()))

    def forward(self) -> Tensor:
        return self.build_filters(self.log_sigma.exp())


def schmid_basis(size: int, sigma_set: int = 4, learn_sigma: bool = False) -> Basis:
    """Build the basis of 13 Schmid filters.

    Args:
        size: Kernel size.
        sigma_set: Row of Dhar's Table 1, from 0 to 5.
        learn_sigma: If True, σ is a parameter.

    Raises:
        ValueError: If `sigma_set` is out of range or `size` < 3.
    """
    if sigma_set not in range(len(SCHMID_SCALES)):
        raise ValueError(f"sigma_set must be in [0, {len(SCHMID_SCALES) - 1}], got {sigma_set}")
    if size < 3:
        raise ValueError(f"kernel_size must be >= 3 for zero-mean Schmid filters, got {size}")
    scales = zip(SCHMID_SCALES[sigma_set], SCHMID_TAUS, strict=True)
    sigma = [scale for scale, taus in scales for _ in taus]
    return _build_scaled_basis(partial(schmid_filters, size), sigma, learn_sigma)


def gaussian_basis(size: int, sigma: float | None = None, learn_sigma: bool = False) -> Basis:
    """Build the basis of 15 Gaussian derivatives up to order 4.

    Args:
        size: Kernel size.
        sigma: Standard deviation. Default: (size - 1) / 6, so 0.33 at 3×3 and 0.67 at 5×5.
        learn_sigma: If True, σ is a parameter.

    Raises:
        ValueError: If `size` < 3 or `sigma` <= 0.
    """
    sigma = round((size - 1) / 6, 2) if sigma is None else sigma
    if size < 3:
        raise ValueError(f"kernel_size must be >= 3 for Gaussian derivatives, got {size}")
    if sigma <= 0:
        raise ValueError(f"sigma must be > 0, got {sigma}")
    return _build_scaled_basis(partial(gaussian_derivatives, size), [sigma], learn_sigma)


def _build_scaled_basis(
    build_filters: Callable[[Tensor], Tensor], sigma: list[float], learn_sigma: bool
) -> Basis:
    values = torch.tensor(sigma, dtype=torch.float64)
    return LearnedScaleBasis(build_filters, values) if learn_sigma else Basis(build_filters(values))

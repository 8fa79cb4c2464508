import math

import pytest
import torch
from scipy.special import eval_hermite

from lit_rotinv.nn import bases

TAUS = [1, 1, 2, 1, 2, 3, 1, 2, 3, 1, 2, 3, 4]
TABLE_1 = [
    [2, 4, 4, 6, 6, 6, 8, 8, 8, 10, 10, 10, 10],
    [0.58, 0.83, 0.83, 1.68, 1.68, 1.68, 2.5, 2.5, 2.5, 4.18, 4.18, 4.18, 4.18],
    [0.46, 0.66, 0.66, 1.34, 1.34, 1.34, 2, 2, 2, 3.34, 3.34, 3.34, 3.34],
    [0.35, 0.5, 0.5, 1.01, 1.01, 1.01, 1.5, 1.5, 1.5, 2.51, 2.51, 2.51, 2.51],
    [0.23, 0.33, 0.33, 0.67, 0.67, 0.67, 1, 1, 1, 1.67, 1.67, 1.67, 1.67],
    [0.12, 0.17, 0.17, 0.34, 0.34, 0.34, 0.5, 0.5, 0.5, 0.84, 0.84, 0.84, 0.84],
]


@pytest.mark.parametrize("sigma_set", range(6))
def test_schmid_bank_follows_equation_1(sigma_set):
    bank = bases.schmid_basis(5, sigma_set)()
    for actual, sigma, tau in zip(bank, TABLE_1[sigma_set], TAUS, strict=True):
        radii = [math.hypot(x, y) for y in range(-2, 3) for x in range(-2, 3)]
        raw = [
            math.cos(r * math.pi * tau / sigma) * math.exp(-r * r / (2 * sigma**2)) for r in radii
        ]
        centered = [value - sum(raw) / 25 for value in raw]
        expected = [value / sum(map(abs, centered)) for value in centered]
        assert actual.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("sigmas", TABLE_1)
@pytest.mark.parametrize(("size", "radius_count"), [(3, 3), (5, 6)])
def test_schmid_bank_spans_all_isotropic_kernels_of_zero_mean(sigmas, size, radius_count):
    bank = bases.schmid_filters(size, torch.tensor(sigmas, dtype=torch.float64))
    assert torch.linalg.matrix_rank(bank.flatten(1), atol=1e-10) == radius_count - 1


def test_gaussian_derivatives_are_hermite_polynomials_times_a_gaussian():
    x = torch.arange(-2.0, 3).double() / (0.67 * math.sqrt(2))
    derivatives = [
        (-1) ** m * torch.tensor(eval_hermite(m, x.numpy())) * torch.exp(-x * x) for m in range(5)
    ]
    expected = torch.stack(
        [torch.outer(derivatives[i], derivatives[n - i]) for n in range(5) for i in range(n + 1)]
    )
    expected /= expected.norm(dim=(1, 2), keepdim=True)
    torch.testing.assert_close(bases.gaussian_basis(5)(), expected.float())


def test_rings_of_a_3x3_kernel():
    assert bases.ring_indicators(3).tolist() == [
        [[0, 0, 0], [0, 1, 0], [0, 0, 0]],
        [[0, 1, 0], [1, 0, 1], [0, 1, 0]],
        [[1, 0, 1], [0, 0, 0], [1, 0, 1]],
    ]


@pytest.mark.parametrize(("size", "rings"), [(3, 3), (5, 6)])
def test_schmid_filters_span_all_rings_but_the_constant(size, rings):
    schmid = bases.schmid_basis(size)().flatten(1)
    ring = bases.ring_indicators(size).flatten(1).float()
    assert torch.linalg.matrix_rank(schmid, rtol=1e-5) == rings - 1
    assert torch.linalg.matrix_rank(torch.cat([schmid, ring]), rtol=1e-5) == len(ring) == rings


def test_frequency_zero_harmonics_are_isotropic():
    filters = bases.harmonic_filters(5, 0).flatten(1)
    rings = bases.ring_indicators(5).flatten(1)
    assert torch.linalg.matrix_rank(torch.cat([filters, rings])) == len(rings)


def test_schmid_basis_rejects_kernel_size_1():
    with pytest.raises(ValueError, match="kernel_size must be >= 3"):
        bases.schmid_basis(1)

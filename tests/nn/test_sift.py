import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import compute_rotation_error

from lit_rotinv.datasets.transforms import rotate_images
from lit_rotinv.nn import MixedPool2d, SIFTPool2d, StochasticPool2d, WaveletPool2d

MODES = ["upright", "paper", "frame"]


def compute_reference_sift(patch, assign_orientation):
    """Section II.B of the paper, one pixel at a time."""
    height, width = patch.shape

    def get_pixel(x, y):
        return patch[min(max(y, 0), height - 1), min(max(x, 0), width - 1)]

    pixels = []
    orientations = np.zeros(36)
    for y in range(height):
        for x in range(width):
            dx = get_pixel(x + 1, y) - get_pixel(x - 1, y)
            dy = get_pixel(x, y + 1) - get_pixel(x, y - 1)
            offsets = ((x - (width - 1) / 2) / (width / 2), (y - (height - 1) / 2) / (height / 2))
            weight = math.hypot(dx, dy) * math.exp(-(offsets[0] ** 2 + offsets[1] ** 2) / 2)
            theta = math.degrees(math.atan2(dy, dx))
            orientations[round(theta / 10) % 36] += weight
            pixels.append((x, y, weight, theta))
    reference = 10 * orientations.argmax() if assign_orientation else 0
    cells = np.zeros((4, 4, 8))
    for x, y, weight, theta in pixels:
        lower, fraction = divmod((theta - reference) % 360 / 45, 1)
        # Quarters of a pixel never straddle the edge of a cell, whatever the patch's size.
        for row in [(4 * y + quarter) // height for quarter in range(4)]:
            for column in [(4 * x + quarter) // width for quarter in range(4)]:
                cells[row, column, int(lower) % 8] += weight * (1 - fraction)
                cells[row, column, int(lower + 1) % 8] += weight * fraction
    clipped = np.minimum(cells.ravel() / np.linalg.norm(cells), 0.2)
    return clipped / np.linalg.norm(clipped)


@pytest.mark.parametrize("mode", ["upright", "paper"])
@pytest.mark.parametrize("size", [(16, 16), (24, 20), (17, 17), (18, 23)])
def test_matches_reference_implementation(mode, size):
    patches = torch.rand(2, 2, *size).double()
    patches[0, 0, :8] *= 20  # Strong enough to be clipped.
    expected = [
        compute_reference_sift(patch.numpy(), mode == "paper") for patch in patches.flatten(0, 1)
    ]
    np.testing.assert_allclose(SIFTPool2d(mode)(patches).view(4, 128), expected, atol=1e-10)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(16, 16), (17, 18)])
def test_gradcheck(mode, size):
    patches = torch.rand(1, 2, *size).double().requires_grad_()
    projection = torch.randn(256, 3).double()
    assert torch.autograd.gradcheck(lambda x: SIFTPool2d(mode)(x) @ projection, patches, eps=1e-7)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_flat_patches_give_finite_values_and_gradients(mode, dtype):
    patches = torch.zeros(3, 1, 16, 16, dtype=dtype)
    patches[1] = 0.7
    patches[2, 0, 5, 9] = 1
    patches.requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        descriptors = SIFTPool2d(mode)(patches)
    descriptors.float().mul(torch.rand(3, 128)).sum().backward()
    assert descriptors.isfinite().all() and patches.grad.isfinite().all()
    assert not descriptors[:2].any() and descriptors[2].float().norm().item() == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize("size", [(16, 16), (19, 19), (18, 25)])
def test_only_the_frame_mode_is_invariant(size):
    patches = torch.rand(3, 2, *size).double()
    patches[0] += patches[0].flip(-1)  # A mirror-symmetric patch has tied orientations.
    assert compute_rotation_error(SIFTPool2d("frame").eval(), patches) < 1e-10
    assert compute_rotation_error(SIFTPool2d("frame").train(), patches[1:]) < 1e-10
    assert compute_rotation_error(SIFTPool2d("paper"), patches) > 1


def test_frame_mode_is_approximately_invariant_at_33_degrees():
    image = F.interpolate(torch.randn(1, 3, 4, 4), 40, mode="bicubic")
    rotated = rotate_images(image, torch.tensor(33.0), False)
    change = {mode: (SIFTPool2d(mode)(rotated) - SIFTPool2d(mode)(image)).norm() for mode in MODES}
    assert change["frame"] < 0.2 * change["paper"]


def test_rejects_patches_smaller_than_16():
    with pytest.raises(ValueError, match="at least 16×16"):
        SIFTPool2d()(torch.zeros(1, 1, 15, 20))


WINDOW = torch.tensor([[[[1.0, 3], [0, 4]]]])


def test_mixed_pooling_samples_max_or_average():
    assert set(MixedPool2d()(WINDOW.expand(50, 1, 2, 2)).flatten().tolist()) == {2, 4}
    assert MixedPool2d().eval()(WINDOW) == 3


def test_stochastic_pooling_samples_proportionally():
    samples = StochasticPool2d()(WINDOW.expand(8000, 1, 2, 2)).flatten().long()
    assert (samples.bincount() / 8000).tolist() == pytest.approx(
        [0, 1 / 8, 0, 3 / 8, 4 / 8], abs=0.02
    )
    assert StochasticPool2d().eval()(WINDOW) == (1 + 9 + 16) / 8
    for training in (True, False):
        negative = (-WINDOW).requires_grad_()
        pooled = StochasticPool2d().train(training)(negative)
        pooled.backward()
        assert pooled == 0 and negative.grad.isfinite().all()


def test_wavelet_pooling_is_the_haar_approximation():
    low_pass = torch.tensor([1, 1]) / math.sqrt(2)
    assert WaveletPool2d()(WINDOW).item() == pytest.approx(low_pass @ WINDOW[0, 0] @ low_pass)

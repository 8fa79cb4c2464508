import pytest
import torch
from helpers import rotate_90

from data_modules.images.mnist import Digits
from lit_rotinv.datasets.transforms import augment_images, rotate_images


def test_rotation_agrees_with_rot90_and_keeps_lengths_in_a_non_square_image():
    images = torch.rand(2, 1, 9, 9)
    torch.testing.assert_close(rotate_images(images, torch.tensor(90.0), True), rotate_90(images))
    dot = torch.zeros(1, 1, 9, 15)
    dot[0, 0, 4, 10] = 1
    assert rotate_images(dot, torch.tensor(90.0), True)[0, 0, 1, 7] == pytest.approx(1, abs=1e-4)


def test_only_rotation_changes_the_orientation():
    bar = torch.zeros(200, 1, 28, 28)
    bar[:, :, 4:24, 13:15] = 1
    for rotation, upright in (("none", True), ("right_angles", False), ("any_angle", False)):
        is_bright = augment_images(bar, rotation, 1.0, 1.0, True)[:, 0] > 0.3
        assert (is_bright.any(2).sum(1) > 2 * is_bright.any(1).sum(1)).all() == upright


def test_shift_is_independent_of_distortion():
    dot = torch.zeros(200, 1, 28, 28)
    dot[:, :, 12:16, 12:16] = 1
    offsets = torch.arange(28) - 13.5

    def compute_shift_std(**settings):
        data = Digits(**settings)
        rows = augment_images(dot, "none", data.distortion, data.shift, True)[:, 0].sum(2)
        return (rows @ offsets / rows.sum(1)).std()

    # Uniform within 12% of 14 pixels.
    assert compute_shift_std(shift=1) == pytest.approx(0.12 * 14 / 3**0.5, rel=0.15)
    assert compute_shift_std(distortion=0.3, shift=0) < 0.25 < compute_shift_std(distortion=0.3)


def test_rotation_augmentation_keeps_the_contrast_of_fine_detail():
    stripes = torch.sin(torch.arange(28) * torch.pi / 3).expand(50, 1, 28, 28)
    augmented = augment_images(stripes, "any_angle", 0, 0, False)[..., 7:21, 7:21]
    bilinear = rotate_images(stripes, 360 * torch.rand(50), False)[..., 7:21, 7:21]
    assert bilinear.std() < 0.93 * 0.5**0.5 < 0.98 * 0.5**0.5 < augmented.std()

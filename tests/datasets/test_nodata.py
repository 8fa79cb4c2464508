import numpy as np
import pytest
import torch
from helpers import rotate_90

from lit_rotinv.datasets.nodata import mirror_into_nodata


@pytest.mark.parametrize("padding", [((0, 5), (0, 0)), ((3, 4), (6, 2))])
def test_border_equals_symmetric_padding(padding):
    image = np.random.default_rng(0).random((2, 9, 11), np.float32)
    padded = np.pad(image, ((0, 0), *padding), constant_values=np.nan)
    expected = np.pad(image, ((0, 0), *padding), "symmetric")
    np.testing.assert_array_equal(mirror_into_nodata(torch.from_numpy(padded)), expected)


@pytest.mark.parametrize("fraction", [0.05, 0.5, 0.9, 0.99])
def test_fill_is_equivariant_and_keeps_valid_pixels(fraction):
    missing = torch.rand(17, 24) < fraction
    image = torch.rand(3, 17, 24).masked_fill(missing, torch.nan)
    filled = mirror_into_nodata(image)
    assert filled.isfinite().all() and torch.equal(filled[:, ~missing], image[:, ~missing])
    for count in range(4):
        for source, expected in ((image, filled), (image.mT, filled.mT)):
            assert torch.equal(
                mirror_into_nodata(rotate_90(source, count)), rotate_90(expected, count)
            )


def test_image_without_valid_pixels_stays_nodata():
    assert mirror_into_nodata(torch.full((1, 3, 4), torch.nan)).isnan().all()

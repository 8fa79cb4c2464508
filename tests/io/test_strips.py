import random

import pytest
import torch
import torch.nn.functional as F

from lit_rotinv.io.strips import resize_strips


@pytest.mark.parametrize("seed", range(10))
def test_streamed_resizing_agrees_with_torch(seed):
    lengths = tuple(random.Random(seed).sample(range(2, 400), 4))
    image = torch.rand(2, *lengths[:2])
    streamed = torch.cat(list(resize_strips(image.split(13, 1), lengths[:2], lengths[2:])), 1)
    expected = F.interpolate(image[None].double(), lengths[2:], mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(streamed, expected.float())


def test_nodata_does_not_affect_valid_resized_pixels():
    image = torch.full((1, 40, 40), 7.0)
    image[:, :20] = torch.nan
    resized = next(resize_strips([image], (40, 40), (10, 10)))
    assert resized[:, :4].isnan().all() and torch.allclose(resized[:, 5:], torch.tensor(7.0))

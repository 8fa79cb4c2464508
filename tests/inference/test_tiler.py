import random
from itertools import pairwise

import pytest
import torch
from helpers import rotate_90
from torch import nn

import lit_rotinv
from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.errors import InputError
from lit_rotinv.inference import onnx_runtime
from lit_rotinv.inference.engine import Engine, create_engine
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.models.checkpoint import NormalizedModel

CPU = torch.device("cpu")


def predict_scene(engine, image, tiler):
    return torch.cat(list(engine.predict_scene(image, tiler, 3)), 1)


@pytest.mark.parametrize(
    "tiler", [Tiler(32), Tiler(64), Tiler(128), Tiler(128, 32), Tiler(512, 32)]
)
def test_tile_offsets_are_symmetric_and_cover_every_length(tiler):
    for length in range(1, 1300):
        size, offsets = tiler.compute_offsets(length)
        assert offsets == sorted(length - size - offset for offset in offsets)
        assert offsets[0] <= 0 and size % 32 == 0 and size <= tiler.tile_size
        overlap = min(tiler.overlap or size, size // 4) - 1
        assert all(second - first <= size - overlap for first, second in pairwise(offsets))


def test_large_tiles_add_few_pixels():
    layouts = {length: Tiler(512, 32).compute_offsets(length) for length in range(1000, 5000, 7)}
    ratios = [size * len(offsets) / length for length, (size, offsets) in layouts.items()]
    # Tiles that overlap by a quarter give 4/3 or more.
    assert sum(ratios) / len(ratios) < 1.13 and max(ratios) < 1.25


@pytest.mark.parametrize("seed", range(8))
def test_tiling_a_pixelwise_model_changes_nothing(seed):
    image = torch.randn(2, *random.Random(seed).sample(range(1, 300), 2))
    model = nn.Conv2d(2, 3, 1).requires_grad_(False)
    tiled = predict_scene(Engine(model, CPU), image, Tiler(64, 8 if seed % 2 else None))
    torch.testing.assert_close(tiled, model(image).softmax(0))


@pytest.mark.parametrize("size", [(97, 131), (19, 30), (64, 200)])
@pytest.mark.parametrize(("name", "exact"), [("unet_ring", True), ("unet", False)])
def test_tiled_prediction_is_as_exact_as_its_model(name, exact, size):
    engine = Engine(
        lit_rotinv.create_model(name, 2, 3, width=4, depth=2).double().eval(), CPU, True
    )
    image = 30 * torch.randn(2, *size).double()
    image[:, 3:11, :9] = torch.nan
    for tiler in (Tiler(64), Tiler(64, 8)):
        upright = predict_scene(engine, image, tiler)
        rotated = [rotate_90(predict_scene(engine, rotate_90(image, k), tiler), -k) for k in (1, 2)]
        error = max((other - upright).nan_to_num().abs().max() for other in rotated)
        assert error < 1e-6 if exact else error > 1e-3


def test_empty_tiles_skip_the_network():
    image = torch.full((3, 96, 320), torch.nan)
    image[:, :8, :8] = 1
    batch_sizes = []
    result = predict_scene(
        Engine(lambda x: batch_sizes.append(len(x)) or x, CPU, True), image, Tiler(32)
    )
    assert batch_sizes == [1] and torch.equal(result.isnan(), image.isnan())


def create_model(name, **options):
    info = DataInfo(
        "", "segmentation", list("abc"), [1] * 3, [5.0] * 2, [2.0] * 2, [0, 9], {}, "", crop_size=32
    )
    return NormalizedModel(name, options, info).eval()


def test_onnx_runtime_and_bf16_are_exact_and_close_to_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(onnx_runtime, "CACHE_DIRECTORY", tmp_path)
    model = create_model("fpn_fast", encoder="test_resnet", pretrained=False, width=8)
    images = 5 + 2 * torch.randn(2, 2, 64, 96)
    expected = model(images).detach()
    for precision, tolerance in (("auto", 1e-4), ("bf16", 0.05)):
        # Lightning's test loop creates its engine in inference mode.
        with torch.inference_mode():
            engine = create_engine(model, CPU, 1e9, precision)
        # In float32 the upsampling follows the average, and rounds differently by axis.
        error = (engine(rotate_90(images)) - rotate_90(engine(images))).abs().max()
        assert error <= (1e-6 * expected.abs().max() if precision == "auto" else 0)
        assert 0 < (engine(images) - expected).abs().max() < tolerance * expected.abs().max()
    assert len(list(tmp_path.rglob("*.onnx"))) == 1


def test_half_precision_is_rejected_where_it_breaks_exactness():
    with pytest.raises(InputError, match="precision must be 32 for unet_ring"):
        create_engine(create_model("unet_ring", width=2), CPU, 1, "bf16")


def test_tiles_larger_than_the_crops_get_the_least_overlap():
    model = create_model("unet_ring", width=2)
    # Two tiles of 512 cover 992 pixels with an overlap of 32; a quarter would need three.
    assert Tiler.from_model(model, 512).compute_offsets(992) == (512, [0, 480])
    assert Tiler.from_model(model, 32).compute_offsets(80) == (32, [0, 24, 48])

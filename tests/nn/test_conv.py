import random

import pytest
import torch
from helpers import compute_rotation_error
from torch import nn

import lit_rotinv
from lit_rotinv.nn import GaussianConv2d, RingConv2d, SchmidConv2d, SymmetricMaxPool2d
from lit_rotinv.nn.convert import fuse_batch_norm

LAYERS = [SchmidConv2d, GaussianConv2d, RingConv2d]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("seed", range(12))
def test_matches_conv2d_with_same_arguments(layer, seed):
    choose = random.Random(seed).choice
    stride = choose([1, 2, (1, 2)])
    padding = choose([0, 1, (2, 0), "valid"] + ["same"] * (stride == 1))
    arguments = (4, 6, choose([3, 5, (5, 5)]), stride, padding, choose([1, 2]), choose([1, 2]))
    options = {
        "bias": choose([True, False]),
        "padding_mode": choose(["zeros", "reflect", "circular"]),
    }
    conv = layer(*arguments, **options)
    standard = nn.Conv2d(*arguments, **options)
    standard.weight.data = conv.weight
    standard.bias = conv.bias
    for images in (torch.randn(2, 4, 13, 16), torch.randn(4, 13, 16)):
        torch.testing.assert_close(conv(images), standard(images))
        torch.testing.assert_close(lit_rotinv.fold(conv)(images), standard(images))


@pytest.mark.parametrize("layer", [SchmidConv2d, RingConv2d])
@pytest.mark.parametrize(("size", "padding"), [(3, "same"), (5, 2), (5, 0), (7, (1, 3))])
def test_factorized_matches_dense_output_and_gradients(layer, size, padding):
    conv = layer(3, 4, size, padding=padding, dtype=torch.float64)
    nn.init.normal_(conv.bias)
    images = torch.randn(2, 3, 9, 12, dtype=torch.float64, requires_grad=True)
    results = []
    for output in (conv.forward_factorized(images), conv.forward_dense(images)):
        results.append(
            (output, *torch.autograd.grad(output.sin().sum(), [images, *conv.parameters()]))
        )
    # The Schmid filters are stored in float32, so their mean is zero only to its precision.
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12 if layer is RingConv2d else 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunk_pixels", [1, 24, 170], ids=["rows", "strips", "images"])
def test_chunked_factorized_matches_dense_gradients(monkeypatch, dtype, chunk_pixels):
    monkeypatch.setattr("lit_rotinv.nn.factorized.rings.CHUNK_BYTES", 0)
    monkeypatch.setattr("lit_rotinv.nn.factorized.rings.MIN_CHUNK_PIXELS", chunk_pixels)
    conv = SchmidConv2d(4, 6, 5, padding=2)
    images = torch.randn(7, 4, 7, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        factorized = conv.forward_factorized(images)
    assert factorized.dtype == dtype
    results = [
        torch.autograd.grad(output.float().square().sum(), [images, *conv.parameters()])
        for output in (factorized, conv.forward_dense(images))
    ]
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("layer", [SchmidConv2d, RingConv2d])
def test_factorized_supports_forward_mode_batched_and_double_gradients(layer):
    conv = layer(2, 3, 3, padding=1, dtype=torch.float64)
    images = torch.randn(2, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        conv.forward_factorized, images, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(conv.forward_factorized, images, fast_mode=True)


def test_wide_layer_supports_vmap_and_compile():
    conv = RingConv2d(96, 96, 5, padding=2)
    images = torch.randn(1, 4, 96, 14, 14)
    expected = conv(images[0])
    for actual in (
        torch.vmap(conv)(images)[0],
        torch.compile(conv, backend="eager", fullgraph=True)(images[0]),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layer", LAYERS)
def test_even_kernel_with_same_padding_is_rejected(layer):
    with pytest.raises(ValueError, match="kernel_size must be odd with padding='same', got 4"):
        layer(3, 2, 4, padding="same")


def test_even_kernel_with_symmetric_padding_is_equivariant():
    assert compute_rotation_error(RingConv2d(2, 3, 4, padding=1), torch.randn(2, 2, 8, 9)) < 1e-5


def test_wide_layer_exports_and_reloads(tmp_path):
    conv = RingConv2d(96, 192, 5, padding=2)
    images = torch.randn(4, 96, 14, 14)
    torch.export.save(torch.export.export(conv, (images,)), tmp_path / "conv.pt2")
    loaded = torch.export.load(tmp_path / "conv.pt2").module()
    torch.testing.assert_close(loaded(images), conv(images), rtol=1e-4, atol=1e-5)


def test_wide_layer_uses_factorized_path_and_preserves_memory_format(monkeypatch):
    conv = RingConv2d(96, 192, 5, padding=2)
    images = torch.randn(4, 96, 14, 14)
    expected = conv.forward_dense(images)
    monkeypatch.setattr(conv, "forward_dense", None)
    torch.testing.assert_close(conv(images), expected, rtol=1e-4, atol=1e-5)
    assert conv(images).is_contiguous()
    output = conv(images.to(memory_format=torch.channels_last))
    assert output.is_contiguous(memory_format=torch.channels_last)
    # The gradient of a sum has a stride of 0 on every axis.
    gradients = [torch.autograd.grad(y.sum(), conv.coefficients) for y in (output, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("layer", "exact"),
    [(SchmidConv2d, True), (RingConv2d, True), (GaussianConv2d, False), (nn.Conv2d, False)],
)
def test_only_isotropic_layers_commute_with_rotation(layer, exact):
    error = compute_rotation_error(
        layer(2, 3, 5, padding="same").double(), torch.randn(2, 2, 9, 12).double()
    )
    assert error < 1e-10 if exact else error > 0.1


@pytest.mark.parametrize("layer", [SchmidConv2d, GaussianConv2d])
def test_learned_sigma_recovers_a_scale(layer):
    student = layer(1, 1, 5, learn_sigma=True)
    teacher = layer(1, 1, 5, learn_sigma=True).requires_grad_(False)
    teacher.coefficients.copy_(student.coefficients.detach())
    teacher.basis.log_sigma += 0.05
    optimizer = torch.optim.Adam([student.basis.log_sigma], 0.002)
    initial_error = (student.weight - teacher.weight).norm().item()
    for _ in range(100):
        optimizer.zero_grad()
        (student.weight - teacher.weight).norm().backward()
        optimizer.step()
    assert (student.weight - teacher.weight).norm() < initial_error / 5


def test_symmetric_max_pool_is_equivariant_at_odd_sizes():
    for height, width in [(1, 2), (4, 6), (5, 8), (7, 9)]:
        assert compute_rotation_error(SymmetricMaxPool2d(), torch.randn(2, 2, height, width)) == 0
    assert compute_rotation_error(nn.MaxPool2d(2), torch.randn(2, 2, 7, 9)) > 0.1


def test_projection_averages_each_ring():
    conv = nn.Conv2d(1, 1, 3)
    conv.weight.data = torch.tensor([[[[1.0, 8, 3], [0, 5, 0], [0, 4, 0]]]])
    converted, breaking_layers = lit_rotinv.convert(conv, torch.randn(1, 1, 8, 8))
    torch.testing.assert_close(
        converted.weight[0, 0], torch.tensor([[1.0, 3, 1], [3, 5, 3], [1, 3, 1]])
    )
    assert breaking_layers == []


def test_convert_reports_non_equivariant_layers():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, 2, 1),
        nn.Conv2d(4, 4, (1, 3), padding=(0, 1)), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2),
    )  # fmt: skip
    converted, breaking_layers = lit_rotinv.convert(model, torch.randn(1, 1, 8, 8))
    assert breaking_layers == ["2", "3", "5"]
    assert isinstance(converted[0], RingConv2d) and type(model[0]) is nn.Conv2d


def test_fuse_batch_norm_preserves_output():
    model = lit_rotinv.create_model("unet_ring", 3, 4, width=4, depth=2)
    images = torch.randn(2, 3, 16, 16)
    model(images)
    expected = model.eval()(images)
    torch.testing.assert_close(fuse_batch_norm(model)(images), expected)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())

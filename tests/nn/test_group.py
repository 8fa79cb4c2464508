import pytest
import torch
import torch.nn.functional as F
from helpers import compute_rotation_error, rotate_90
from torch import nn

from lit_rotinv import create_model
from lit_rotinv.datasets.transforms import rotate_images
from lit_rotinv.nn import (
    BlurPool2d,
    Group,
    GroupBatchNorm2d,
    GroupConv2d,
    GroupPool,
    GroupReadout,
    LiftingConv2d,
)

GROUPS = [Group(4), Group(8), Group(12), Group(4, reflections=True), Group(8, reflections=True)]


def build_network(group):
    return nn.Sequential(
        LiftingConv2d(2, 3, 5, group), GroupBatchNorm2d(3, group), nn.ReLU(), BlurPool2d(),
        GroupConv2d(3, 2, 5, group), nn.ReLU(), GroupConv2d(2, 2, 3, group), GroupPool(group),
    ).double()  # fmt: skip


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_equivariant_to_rotations_and_optional_reflections(group):
    model = build_network(group)
    images = torch.randn(2, 2, 11, 14).double()
    assert compute_rotation_error(model, images) < 1e-10
    reflection_error = (model(images.flip(-1)).flip(-1) - model(images)).abs().max()
    assert reflection_error < 1e-10 if group.reflections else reflection_error > 1e-3


def test_lifting_is_one_kernel_in_each_orientation():
    kernels = LiftingConv2d(1, 1, 5, Group(4)).weight[:, 0]
    for count in range(4):
        torch.testing.assert_close(kernels[count], rotate_90(kernels[0], count))
    assert not torch.allclose(kernels[0], kernels[1])


def test_rotation_by_45_degrees_shifts_c8_orientations_by_one():
    layers = nn.Sequential(LiftingConv2d(1, 4, 7, Group(8)), GroupConv2d(4, 4, 5, Group(8)))
    image = F.interpolate(torch.randn(1, 1, 7, 7), 41, mode="bicubic")
    upright, rotated = (
        layers(x)[0, :, 20, 20].view(8, 4)
        for x in (image, rotate_images(image, torch.tensor(45.0), True))
    )
    assert (rotated - upright.roll(1, 0)).norm() < 0.25 * (rotated - upright).norm()


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_factorized_matches_dense_output_and_gradients(group):
    conv = GroupConv2d(2, 3, 7, group).double()
    images = torch.randn(2, 2 * group.order, 8, 9).double().requires_grad_()
    results = [
        (output, *torch.autograd.grad(output.sin().sum(), [images, conv.coefficients]))
        for output in (conv.forward_factorized(images), conv.forward_dense(images))
    ]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_tapered_mask_reduces_error_at_45_degrees():
    def compute_error_at_45_degrees(taper):
        torch.manual_seed(0)
        model = create_model("steerable", 1, 50, rotations=8, taper=taper).eval()
        flat = torch.ones(1, 1, 28, 28)
        # A constant image is isotropic, so all orientations should have equal responses.
        fields = nn.Sequential(*list(model)[:-3])(flat).view(8, -1)
        return (fields[1] - fields[0]).norm() / fields.norm()

    assert compute_error_at_45_degrees(0.33) < compute_error_at_45_degrees(0) / 2


def test_batch_norm_shares_statistics_across_orientations():
    maps = torch.randn(5, 4, 3, 6, 7) + torch.arange(4.0)[:, None, None, None]
    expected = nn.BatchNorm3d(3)(maps.transpose(1, 2)).transpose(1, 2).flatten(1, 2)
    torch.testing.assert_close(GroupBatchNorm2d(3, Group(4))(maps.flatten(1, 2)), expected)


def test_group_rejects_rotations_not_divisible_by_4():
    with pytest.raises(ValueError, match="multiple of 4"):
        Group(6)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_readout_is_rotation_invariant_and_position_sensitive(group):
    model = nn.Sequential(
        LiftingConv2d(1, 2, 3, group), GroupReadout(2, 3, group), GroupPool(group)
    ).double()
    images = F.pad(torch.randn(2, 1, 5, 6), (5, 5, 4, 4)).double()
    assert compute_rotation_error(model, images) < 1e-10
    assert not torch.allclose(model(images.roll(2, -1)), model(images), atol=1e-3)
    assert torch.allclose(model(images.flip(-1)), model(images)) == group.reflections


@pytest.mark.parametrize("shape", [(7, 5, 4), (4, 1, 2)], ids=str)
def test_factorized_matches_dense_in_chunks_and_lanes(monkeypatch, shape):
    monkeypatch.setattr("lit_rotinv.nn.factorized.spectral.ROW_PIXELS", 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    conv = GroupConv2d(2, 3, 5, Group(8))
    images = torch.randn(shape[0], 16, *shape[1:], requires_grad=True)
    results = [
        (output, *torch.autograd.grad(output.sin().sum(), [images, conv.coefficients]))
        for output in (conv.forward_factorized(images), conv.forward_dense(images))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_factorized_supports_autocast_and_double_backward():
    conv = GroupConv2d(1, 2, 3, Group(4))
    images = torch.randn(2, 4, 3, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        output = conv.forward_factorized(images)
        output.sum().backward()
        torch.testing.assert_close(output, conv.forward_dense(images), rtol=0.02, atol=0.02)
    conv.double()
    assert torch.autograd.gradgradcheck(conv.forward_factorized, images.double(), fast_mode=True)


@pytest.mark.parametrize("fields", [3, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_matches_batch_norm_3d_gradients_and_state(fields, dtype, memory_format):
    norm = GroupBatchNorm2d(fields, Group(4))
    reference = nn.BatchNorm3d(fields)
    nn.init.normal_(reference.weight)
    nn.init.normal_(reference.bias)
    norm.norm.load_state_dict(reference.state_dict())
    maps = torch.randn(3, 4 * fields, 5, 6) + torch.randn(4 * fields, 1, 1)
    maps = maps.to(dtype, memory_format=memory_format).requires_grad_()
    expected = reference(maps.float().unflatten(1, (4, -1)).transpose(1, 2))
    expected = expected.transpose(1, 2).flatten(1, 2).to(dtype)
    cotangent = torch.randn_like(expected)
    results = [
        (output, *torch.autograd.grad(output, [maps, *module.parameters()], cotangent))
        for output, module in ((norm(maps), norm), (expected, reference))
    ]
    tolerance = 1e-4 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(norm.norm.state_dict(), reference.state_dict())


def test_batch_norm_supports_double_backward():
    maps = torch.randn(2, 8, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        GroupBatchNorm2d(2, Group(4)).double(), maps, fast_mode=True
    )

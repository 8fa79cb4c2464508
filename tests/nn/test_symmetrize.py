from collections import namedtuple

import pytest
import torch
from helpers import compute_rotation_error, rotate_90
from torch import nn

from lit_rotinv import symmetrize
from lit_rotinv.nn.symmetrize import average_over_transforms, list_transforms


def build_classifier():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )


def build_segmenter():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 3, padding=1))


@pytest.mark.parametrize("build_model", [build_classifier, build_segmenter])
@pytest.mark.parametrize("size", [(8, 8), (9, 9), (7, 12)])
def test_symmetrized_network_is_equivariant(build_model, size):
    standard = build_model()
    images = torch.randn(4, 2, *size)
    assert compute_rotation_error(standard, images) > 0.05
    assert compute_rotation_error(symmetrize(standard), images) == 0
    assert compute_rotation_error(symmetrize(standard, "canonical"), images) == 0
    assert (
        compute_rotation_error(symmetrize(standard.bfloat16(), "canonical"), images.bfloat16()) == 0
    )


def test_average_equals_mean_over_four_rotations():
    standard = build_segmenter()
    images = torch.randn(1, 2, 5, 6)
    expected = sum(rotate_90(standard(rotate_90(images, count)), -count) for count in range(4)) / 4
    torch.testing.assert_close(symmetrize(standard)(images), expected)


@pytest.mark.parametrize("mode", ["average", "canonical"])
@pytest.mark.parametrize("size", [(8, 8), (7, 12)])
def test_reflections(mode, size):
    model = symmetrize(build_segmenter(), mode, reflections=True)
    images = torch.randn(4, 2, *size)
    torch.testing.assert_close(model(images.flip(-1)).flip(-1), model(images))
    assert compute_rotation_error(model, images) < 1e-5


@pytest.mark.parametrize("build_model", [build_classifier, build_segmenter])
def test_tied_orientations_are_averaged(build_model):
    images = torch.randint(4, (3, 2, 8, 8)).float()
    images[0] += rotate_90(images[0], 2).clone()
    images[1] = 1
    standard = build_model()
    assert compute_rotation_error(symmetrize(standard, "canonical"), images) == 0
    torch.testing.assert_close(
        symmetrize(standard, "canonical")(images)[:2], symmetrize(standard)(images)[:2]
    )


@pytest.mark.parametrize(
    ("options", "pass_count"),
    [({}, 4), ({"mode": "canonical"}, 1), ({"sample_in_training": True}, 1)],
)
def test_forward_pass_count(options, pass_count):
    standard = build_classifier()
    batch_sizes = []
    standard.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))
    symmetrize(standard, **options)(torch.randn(5, 2, 8, 8)).sum().backward()
    assert sum(batch_sizes) == 5 * pass_count and standard[0].weight.grad.any()


Output = namedtuple("Output", ["logits", "auxiliary"])


class PostprocessedConv(nn.Conv2d):
    def __init__(self, postprocess):
        super().__init__(2, 3, 3, padding=1)
        self.postprocess = postprocess

    def forward(self, images):
        return self.postprocess(super().forward(images))


@pytest.mark.parametrize("reflections", [False, True])
@pytest.mark.parametrize("size", [(9, 9), (7, 12)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_average_is_bit_exact_in_bfloat16(reflections, size, memory_format):
    standard = build_segmenter().bfloat16()
    images = torch.randn(2, 2, *size).to(torch.bfloat16, memory_format=memory_format)
    transforms = list_transforms(reflections)

    def is_bit_exact(function):
        return all(
            torch.equal(function(t.apply(images)), t.apply(function(images))) for t in transforms
        )

    def sum_sequentially(x):
        return sum(t.apply_inverse(standard(t.apply(x).contiguous())) for t in transforms)

    assert is_bit_exact(symmetrize(standard, reflections=reflections))
    assert not is_bit_exact(standard)
    assert not is_bit_exact(sum_sequentially)


@pytest.mark.parametrize("mode", ["average", "canonical"])
def test_nested_outputs_and_maps_without_channel_axis(mode):
    def postprocess(maps):
        return {"output": Output(maps, [maps[:, 0], (maps.mean((2, 3)), None)])}

    model = symmetrize(PostprocessedConv(postprocess), mode)
    images = torch.randn(2, 2, 6, 9)
    images[1] = 1  # Its orientations are tied.
    logits, (mask, (scores, _)) = model(images)["output"]
    actual = model(rotate_90(images))["output"]
    assert type(actual) is Output
    expected = Output(rotate_90(logits), [rotate_90(mask), (scores, None)])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"mode": "canonical"}, {"sample_in_training": True}])
def test_module_may_call_view(options):
    model = symmetrize(PostprocessedConv(lambda maps: maps.view(len(maps), -1)), **options)
    assert model(rotate_90(torch.randn(2, 2, 4, 4))).shape == (2, 48)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_function_receives_memory_format_of_input(memory_format):
    def check_format(images):
        assert images.is_contiguous(memory_format=memory_format)
        return images

    images = torch.randn(2, 3, 4, 5).to(memory_format=memory_format)
    torch.testing.assert_close(average_over_transforms(check_format, images, True), images)


def test_average_rejects_non_tensor_output():
    with pytest.raises(TypeError, match="got ndarray"):
        average_over_transforms(torch.Tensor.numpy, torch.zeros(1, 1, 2, 2))


@pytest.mark.parametrize("reflections", [False, True])
@pytest.mark.parametrize("size", [(2, 2), (2, 3)])
def test_sampling_draws_every_transform_and_inverts_it(reflections, size):
    identity = nn.Identity()
    inputs = set()
    identity.register_forward_hook(lambda _, __, x: inputs.update(map(str, x.tolist())))
    model = symmetrize(identity, reflections=reflections, sample_in_training=True)
    images = torch.randn(1, 1, *size).expand(16, -1, -1, -1)
    for _ in range(10):
        assert torch.equal(model(images), images)
    assert inputs == {str(t.apply(images[0]).tolist()) for t in list_transforms(reflections)}

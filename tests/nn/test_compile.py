"""Each architecture's training step is one static graph."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from lit_rotinv.models.kumar import InvariantSIFTNet, KumarNet
from lit_rotinv.models.nin import NiN
from lit_rotinv.models.steerable import SteerableNet
from lit_rotinv.models.unet.network import ring_unet, steerable_unet
from lit_rotinv.nn import DiscMask, MixedPool2d, StochasticPool2d, WaveletPool2d, symmetrize


def build_pools(in_channels, num_classes):
    conv = nn.Conv2d(in_channels, num_classes, 1)
    return nn.Sequential(conv, MixedPool2d(), StochasticPool2d(), WaveletPool2d())


def build_sampled(in_channels, num_classes):
    conv = nn.Conv2d(in_channels, num_classes, 3)
    return symmetrize(conv, reflections=True, sample_in_training=True)


BUILDERS = {
    "nin": partial(NiN, conv="mixed", width=0.02),
    "pools": build_pools,
    "sift_paper": partial(KumarNet, pooling="hybrid"),
    "sift_frame": partial(InvariantSIFTNet, widths=(2,), hidden=4),
    "steerable": partial(SteerableNet, fields=(2, 2), kernels=(3, 3), readout=2, rotations=4),
    "unet_ring": partial(ring_unet, width=2, depth=1),
    "unet_steerable": partial(steerable_unet, width=2, depth=1),
    "sampled": build_sampled,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_compiled_training_step_matches_eager(name):
    model = BUILDERS[name](2, 3)
    images = torch.randn(4, 2, 24, 24).to(memory_format=torch.channels_last)
    results = []
    torch.compiler.reset()
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        output = function(images)
        gradients = torch.autograd.grad(output.sin().mean(), list(model.parameters()))
        results.append(torch.cat([tensor.flatten() for tensor in (output, *gradients)]))
    assert (results[1] - results[0]).norm() < 1e-3 * results[0].norm()


@pytest.mark.parametrize("name", BUILDERS)
def test_training_step_reads_no_values_on_host(name):
    model = BUILDERS[name](2, 3)
    # Fake tensors have no values, so `item`, `tolist` and `nonzero` raise.
    with FakeTensorMode(allow_non_fake_inputs=True):
        model(torch.empty(4, 2, 24, 24))


def test_constant_cached_in_inference_mode_supports_backward():
    mask = DiscMask(taper=0.123)
    images = torch.ones(1, 1, 5, 5, requires_grad=True)
    with torch.inference_mode():
        expected = mask(images)
    mask(images).sum().backward()
    assert torch.equal(images.grad, expected)

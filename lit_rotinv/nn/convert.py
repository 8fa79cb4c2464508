"""Conversions between `nn.Conv2d` and basis convolutions."""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from lit_rotinv.nn.conv import BasisConv2d, RingConv2d
from lit_rotinv.nn.group import GroupConv2d

CONV_ARGUMENTS = (
    "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups",
    "padding_mode",
)  # fmt: skip


def fold(model: nn.Module) -> nn.Module:
    """Replace basis and group convolutions by `nn.Conv2d` layers with their effective kernels.

    Args:
        model: Any module. It is not modified.

    Returns:
        A copy of `model` that computes the same function.
    """
    return _replace_modules(copy.deepcopy(model), _fold_layer)


def project(model: nn.Module, layer: Callable[..., BasisConv2d] = RingConv2d) -> nn.Module:
    """Project each square `nn.Conv2d` kernel larger than 1×1 onto a basis, by least squares.

    Args:
        model: Any module. It is not modified.
        layer: Basis convolution class that takes the arguments of `nn.Conv2d`.

    Returns:
        A copy of `model` with those convolutions replaced.
    """

    def project_layer(conv: nn.Module) -> nn.Module | None:
        # Subclasses are skipped: a replacement would drop their `forward`.
        if type(conv) is not nn.Conv2d or not conv.kernel_size[0] == conv.kernel_size[1] > 1:
            return None
        replacement = layer(
            **{name: getattr(conv, name) for name in CONV_ARGUMENTS}, bias=False
        ).to(conv.weight)
        inverse = torch.linalg.pinv(replacement.basis().detach().flatten(1).double(), rtol=1e-5)
        replacement.coefficients.data.copy_(conv.weight.detach().flatten(2).double() @ inverse)
        replacement.coefficients.requires_grad_(conv.weight.requires_grad)
        replacement.bias = conv.bias  # type: ignore[assignment]
        return replacement

    return _replace_modules(copy.deepcopy(model), project_layer)


def fuse_batch_norm[Network: nn.Module](model: Network) -> Network:
    """Fuse each `nn.BatchNorm2d` into the convolution that precedes it in an `nn.Sequential`.

    Args:
        model: Module for inference. It is modified in place.

    Returns:
        `model`.
    """
    for block in [
        module for module in model.modules() if type(module).forward is nn.Sequential.forward
    ]:
        for (_, conv), (name, norm) in pairwise(list(block._modules.items())):
            if type(norm) is nn.BatchNorm2d and (
                isinstance(conv, BasisConv2d) or type(conv) is nn.Conv2d
            ):
                assert norm.running_mean is not None and norm.running_var is not None
                parameter_name = "coefficients" if isinstance(conv, BasisConv2d) else "weight"
                weight, conv.bias = fuse_conv_bn_weights(
                    getattr(conv, parameter_name), conv.bias, norm.running_mean, norm.running_var,
                    norm.eps, norm.weight, norm.bias,
                )  # fmt: skip
                setattr(conv, parameter_name, weight)
                setattr(block, name, nn.Identity())
    return model


def _fold_layer(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, BasisConv2d):
        conv = nn.Conv2d(**{name: getattr(layer, name) for name in CONV_ARGUMENTS}, bias=False)
        conv.bias = layer.bias
    elif isinstance(layer, GroupConv2d):
        size = layer.rotated_basis.shape[-1]
        conv = nn.Conv2d(layer.in_channels, layer.out_channels, size, 1, size // 2, bias=False)
    else:
        return None
    conv.weight = nn.Parameter(layer.weight.detach())
    return conv


def _replace_modules(
    module: nn.Module, replace: Callable[[nn.Module], nn.Module | None]
) -> nn.Module:
    visited: dict[nn.Module, nn.Module] = {}

    def visit(current: nn.Module) -> nn.Module:
        # A shared layer is replaced once, so it stays shared.
        if current not in visited:
            replacement = replace(current)
            visited[current] = (
                current if replacement is None else replacement.train(current.training)
            )
            for name, child in list(current._modules.items()) if replacement is None else []:
                if child is not None:
                    setattr(current, name, visit(child))
        return visited[current]

    return visit(module)

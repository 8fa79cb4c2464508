"""Finding the layers at which a network stops commuting with rotation."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rotinv.hardware import full_precision
from lit_rotinv.nn import BasisConv2d, GroupConv2d, RingConv2d, project
from lit_rotinv.nn.symmetrize import Symmetrized

# In float64, rounding stays far below this fraction of a layer's output.
TOLERANCE = 1e-7


class Conversion(NamedTuple):
    """A model with basis convolutions, and the names of its layers that still break invariance."""

    model: nn.Module
    breaking: list[str]


def find_breaking_layers(model: nn.Module, images: Tensor) -> list[str]:
    """Return the names of the layers that do not commute with a 90° rotation, in call order.

    Each layer receives its own rotated input, so one failure does not hide the next. A module is
    listed itself if it fails although its children do not, as one that flattens a map does.
    """
    model = copy.deepcopy(model).double().eval()
    groups = {m.group for m in model.modules() if isinstance(m, GroupConv2d)}
    calls: list[tuple[str, nn.Module, Any, Any]] = []
    inputs: dict[nn.Module, Any] = {}
    hooks = []
    for name, module in model.named_modules():

        def record_input(module: nn.Module, args: Any) -> None:
            inputs[module] = _map_tensors(Tensor.clone, args)

        def record_call(module: nn.Module, args: Any, output: Any, name: str = name) -> None:
            calls.append((name, module, inputs[module], _map_tensors(Tensor.clone, output)))

        hooks += [
            module.register_forward_pre_hook(record_input),
            module.register_forward_hook(record_call),
        ]
    with full_precision(images.device):
        model(images.double())
        for hook in hooks:
            hook.remove()
        # Under symmetrize, and between group layers, only the whole module is equivariant.
        symmetrized_prefixes = [
            f"{n}." if n else "" for n, m in model.named_modules() if isinstance(m, Symmetrized)
        ]
        breaking: list[str] = []
        for name, module, args, output in calls:
            inside = any(
                name.startswith(prefix) and name != prefix[:-1] for prefix in symmetrized_prefixes
            )
            explained = any(not name or f"{found}.".startswith(f"{name}.") for found in breaking)
            skipped = inside or explained or (groups and module is not model)
            if not skipped and not _is_equivariant(module, args, output):
                breaking.append(name)
    return [name or type(model).__name__ for name in breaking]


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _rotate_maps(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_rotate_maps, value))
    if isinstance(value, torch.Size) and len(value) == 2:
        return torch.Size(value[::-1])
    is_map = isinstance(value, Tensor) and value.ndim == 4
    return value.rot90(1, (2, 3)).contiguous() if is_map else value


def _is_equivariant(module: nn.Module, args: tuple[Any, ...], output: Any) -> bool:
    expected: list[Tensor] = []
    actual: list[Tensor] = []
    _map_tensors(expected.append, _rotate_maps(output))
    try:
        _map_tensors(actual.append, module(*_rotate_maps(args)))
    except TypeError:
        return True  # It takes keyword arguments, so it is checked as part of its parent.
    except RuntimeError:
        return False  # The rotated shape does not fit it.
    return all(
        a.shape == e.shape
        and (a.double() - e.double()).abs().max() <= TOLERANCE * e.double().abs().max()
        for a, e in zip(actual, expected, strict=True)
    )


def convert(
    model: nn.Module, example: Tensor, layer: Callable[..., BasisConv2d] = RingConv2d
) -> Conversion:
    """Project each square convolution onto the basis of `layer`, in a copy of `model`.

    The projection drops the oriented part of each kernel, so fine-tune the result.

    Args:
        model: Any network.
        example: Images (N, C, H, W) of the real size, on which a strided layer's symmetry depends.
        layer: The class of the new convolutions.

    Returns:
        The copy, and the names of its layers that still break equivariance.
    """
    converted = project(model, layer)
    return Conversion(converted, find_breaking_layers(converted, example))

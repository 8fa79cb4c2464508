"""Copying weights by name between variants of one architecture."""

from torch import Tensor, nn

from lit_rotinv.errors import InputError
from lit_rotinv.nn.symmetrize import Symmetrized


def map_weight_names(model: nn.Module) -> dict[str, str]:
    """Return the state-dict key of each weight by a name that wrappers and dropout do not change.

    `symmetrize` adds no name, and a `Sequential` numbers only its children that have weights.
    """
    keys = list(model.state_dict())
    prefixes = {key.rsplit(".", count)[0] for key in keys for count in range(key.count(".") + 1)}
    names = {}
    for key in keys:
        *path, leaf = key.split(".")
        parts = []
        for depth, part in enumerate(path):
            parent = model.get_submodule(".".join(path[:depth]))
            if isinstance(parent, nn.Sequential) and part.isdigit():
                siblings = (".".join([*path[:depth], str(index)]) for index in range(int(part)))
                parts.append(str(sum(sibling in prefixes for sibling in siblings)))
            elif not isinstance(parent, Symmetrized):
                parts.append(part)
        names[".".join([*parts, leaf])] = key
    return names


def find_output_keys(model: nn.Module, head: str, num_classes: int) -> list[str]:
    """Return the keys of the last layer with `num_classes` outputs below a module named `head`."""
    layers = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear)
        and len(layer.weight) == num_classes
        and (not head or head in name.split("."))
    ]
    return [f"{name}.{key}" for name, layer in layers[-1:] for key in layer.state_dict()]


def copy_weights(
    source: nn.Module,
    target: nn.Module,
    output_keys: list[str] | None = None,
    class_indices: dict[int, int] | None = None,
) -> None:
    """Load the weights of `source` into `target` by name.

    Args:
        source: The trained model.
        target: A variant of it.
        output_keys: The keys in `target` whose rows are classes.
        class_indices: The source row of each target row there. Other rows keep their values.

    Raises:
        InputError: The two differ in a weight's name or shape.
    """
    source_keys = map_weight_names(source)
    target_keys = map_weight_names(target)
    for name in sorted(source_keys.keys() ^ target_keys.keys()):
        raise InputError(f"only one of the two models has the weight {name}")
    stored = source.state_dict()
    weights: dict[str, Tensor] = dict(target.state_dict())
    for name, key in target_keys.items():
        value = stored[source_keys[name]]
        if key in (output_keys or []) and value.shape[1:] == weights[key].shape[1:]:
            rows = weights[key].clone()
            for row, source_row in (class_indices or {}).items():
                rows[row] = value[source_row]
            value = rows
        if value.shape != weights[key].shape:
            raise InputError(
                f"the weight {name} has shape {tuple(value.shape)}, not {tuple(weights[key].shape)}"
            )
        weights[key] = value
    target.load_state_dict(weights)

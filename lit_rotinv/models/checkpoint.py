"""A network together with the description of its training data, and its stored form."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.datasets.lineage import Lineage
from lit_rotinv.errors import InputError
from lit_rotinv.models.migrations import FORMAT_VERSION, migrate_checkpoint
from lit_rotinv.models.registry import (
    MODELS,
    ModelSpec,
    create_model,
    import_model,
    resolve_options,
    wrap_network,
)
from lit_rotinv.models.weights import copy_weights


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and afterwards restore the mode of each submodule."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def extract_logits(output: Any) -> Tensor:
    """Return the logits in a network's output, which torchvision and others wrap."""
    if isinstance(output, Mapping):
        output = output["out"] if "out" in output else output["logits"]
    return output if isinstance(output, Tensor) else output[0]


class NormalizedModel(nn.Module):
    """Maps physical pixel values (N, C, H, W), as floats with NaN at nodata, to logits.

    Args:
        name: The model's name in the registry, or any name if `network` is given.
        options: The options that differ from its defaults.
        data: The description of the training data.
        load_pretrained: If False, pretrained weights are not downloaded.
        network: A user's module, in place of one from the registry.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        data: DataInfo,
        load_pretrained: bool = True,
        network: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.data = data
        self.lineage = Lineage()
        if network is None:
            self.options = resolve_options(name, options)
            self.spec = MODELS[name]
            if not load_pretrained and "pretrained" in self.options:
                options = options | {"pretrained": False}
            self.network = create_model(name, len(data.mean), len(data.classes), **options)
        else:
            self.options = {"symmetrize": True} | options
            self.spec = ModelSpec(data.task, type(network), exact=self.options["symmetrize"])
            self.network = wrap_network(network, self.options)
        mean = data.mean if data.normalize else [0.0] * len(data.mean)
        std = data.std if data.normalize else [1.0] * len(data.std)
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    def normalize(self, images: Tensor) -> Tensor:
        """Return the network's input, in which nodata is 0."""
        normalized = (images - self.mean) / self.std
        normalized = torch.where(normalized.isnan(), 0, normalized)
        # A user's network may call `view`, which needs the standard layout.
        if not self.spec.module_name:
            return normalized.contiguous()
        return normalized.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return extract_logits(self.network(self.normalize(images)))

    def replace_options(self, options: dict[str, Any]) -> Self:
        """Return the same weights under options that add none, such as another `mode`."""
        if not options:
            return self
        other = type(self)(self.name, self.options | options, self.data, load_pretrained=False)
        other.lineage = self.lineage
        try:
            copy_weights(self, other)
        except InputError as error:
            raise InputError(
                f"the run's weights do not fit the options {options}: {error}"
            ) from error
        return other.train(self.training)

    def get_metadata(self) -> dict[str, Any]:
        """Return everything but the weights, as plain values."""
        return {
            "format": FORMAT_VERSION,
            "name": self.name,
            "options": self.options,
            "data": asdict(self.data),
            "lineage": self.lineage.to_json(),
        }


def get_checkpoint_path(run: str | Path) -> Path:
    """Return `run` if it is a checkpoint file, or else the best checkpoint of that directory."""
    return Path(run) if Path(run).suffix == ".ckpt" else Path(run, "best.ckpt")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the migrated contents of a checkpoint, without executing any code in it."""
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint. Is {path.parent} a trained run's directory?")
    errors = (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, TypeError)
    try:
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        version = checkpoint["rotinv"]["format"]
    except errors as error:
        raise InputError(f"{path}: corrupt, or not a checkpoint of lit-rotinv") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path}: has format {version}; upgrade lit-rotinv to read it")
    migrate_checkpoint(checkpoint, path)
    return checkpoint


def read_non_default_options(path: Path) -> tuple[str, dict[str, Any]]:
    """Return a checkpoint's model name, and its options that differ from today's defaults."""
    metadata = read_checkpoint(path)["rotinv"]
    name = metadata["name"]
    defaults = resolve_options(name, {}) if name in MODELS else {"symmetrize": True}
    return name, {key: x for key, x in metadata["options"].items() if x != defaults.get(key)}


def get_model_weights(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Return the state dict of the `NormalizedModel` in a checkpoint."""
    return {key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()}


def load_model(
    run: str | Path | NormalizedModel, network: nn.Module | str | None = None
) -> NormalizedModel:
    """Return the model of a run directory or a checkpoint file, in eval mode on the CPU.

    Args:
        run: The directory or file. A model is returned as it is.
        network: For a run of a user's network: an instance of it, or its class path.
    """
    if isinstance(run, NormalizedModel):
        return run
    path = get_checkpoint_path(run)
    checkpoint = read_checkpoint(path)
    metadata = checkpoint["rotinv"]
    name = metadata["name"]
    data = DataInfo(**metadata["data"])
    if isinstance(network, str):
        import_model(network, data.task)
        name, network = network, None
    if network is None and name not in MODELS:
        raise InputError(
            f"{path}: holds the user-defined model {name}, and a run never imports code. Pass "
            "load(..., network=module), call register_model first, or pass --network CLASS_PATH"
        )
    # Loading must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]):
        model = NormalizedModel(name, metadata["options"], data, False, network)
    try:
        model.load_state_dict(get_model_weights(checkpoint))
    except RuntimeError as error:
        raise InputError(f"{path}: does not fit the network. {str(error)[:400]}") from error
    model.lineage = Lineage.from_json(metadata["lineage"])
    return model.eval()

"""`lit_rotinv.fit`: training from Python."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn

from lit_rotinv.datasets.augmentation import serialize_pipeline
from lit_rotinv.errors import InputError
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.models.checkpoint import evaluation_mode, extract_logits
from lit_rotinv.models.registry import get_model_spec
from lit_rotinv.nn.symmetrize import Symmetrized
from lit_rotinv.presets import find_preset, list_presets, read_yaml_mapping
from lit_rotinv.training.config import TASK_CLASS_PATHS, TrainingConfig
from lit_rotinv.training.data import DescribedDataModule
from lit_rotinv.training.fit import Run, run_training
from lit_rotinv.training.user_data import UserData, UserSource

# The defaults for a user's network, which is often pretrained, and for a user's data.
USER_NETWORK_LR = 0.001
USER_DATA_EPOCHS = 10


def fit(
    model: str | Path | nn.Module,
    data: str | Path | UserSource,
    *,
    run_dir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    symmetrize: bool = True,
) -> Run:
    """Train a model, test it under rotation, and record the run in `run_dir` and in MLflow.

    Args:
        model: A model preset, a YAML file, a name given to `register_model`, or a module that
            maps (N, C, H, W) to (N, classes) or (N, classes, H, W) logits. A module is trained in
            place, and ends with the best weights.
        data: A data preset, a YAML file, a LightningDataModule, or a mapping of `train`, `val`
            and `test` to datasets of `(image, label)` or `{"image": ..., "mask" or "label": ...}`.
            A missing `val` or `test` dataset is drawn from `train`.
        run_dir: The run's directory; the same call resumes it. By default a new one in `runs/`.
        overrides: Options of `rotinv fit` by name, as in `{"trainer.max_steps": 200}`.
            `data.augmentation` may be an albumentations pipeline, and `trainer.*` any object.
        overwrite: Replace a different run in `run_dir`, once this one has finished.
        symmetrize: Whether a module is made exact by averaging over four rotations.

    Returns:
        The run, with `metrics`, `run_dir` and `model`.

    Raises:
        InputError: The data or options are invalid, or `run_dir` holds another run.
    """
    settings = dict(overrides or {}) | {"run_dir": run_dir}
    pipeline = settings.get("data.augmentation")
    if callable(pipeline):
        settings["data.augmentation"] = serialize_pipeline(pipeline)
    datamodule = None if isinstance(data, str | Path) else _wrap_data(data, model, settings)
    arguments = ["-c", str(data)]
    if datamodule:
        # The stored configuration cannot rebuild the data, and says so by this class.
        arguments = [f"--data={UserData.__module__}.{UserData.__name__}"]
        if not settings.keys() & {"trainer.max_epochs", "trainer.max_steps"}:
            settings["trainer.max_epochs"] = USER_DATA_EPOCHS
    if isinstance(model, nn.Module):
        model = model.module if isinstance(model, Symmetrized) else model
        task = datamodule.info.task if datamodule else _get_preset_task(str(data))
        # The digest tells a run of another architecture from one that can be resumed.
        shapes = [(key, tuple(value.shape)) for key, value in model.state_dict().items()]
        name = f"{type(model).__name__}_{compute_digest(repr(shapes))[:6]}"
        arguments += [
            f"--model={TASK_CLASS_PATHS[task]}",
            f"--model.name={name}",
            f"--model.lr={USER_NETWORK_LR}",
        ]
    elif str(model) in list_presets("model") or Path(model).is_file():
        arguments += ["-c", str(model)]
    else:
        arguments += [
            f"--model={TASK_CLASS_PATHS[get_model_spec(str(model)).task]}",
            f"--model.name={model}",
        ]
    if not symmetrize:
        settings["model.options.symmetrize"] = False
    # Lightning would stop at the preset's epochs before it reaches the requested steps.
    if datamodule and "trainer.max_steps" in settings:
        settings.setdefault("trainer.max_epochs", -1)
    options, trainer_objects = _format_settings(settings)
    config = TrainingConfig([*arguments, *options, *["--overwrite"] * overwrite], trainer_objects)
    if datamodule:
        config.datamodule = datamodule
    if callable(pipeline):
        config.datamodule.augmentation.pipeline = pipeline  # type: ignore[attr-defined]
        config.has_custom_augmentation = settings["data.augmentation"] is None
    if isinstance(model, nn.Module):
        config.task.set_network(model)
    return run_training(config)


def _wrap_data(data: UserSource, model: Any, settings: dict[str, Any]) -> DescribedDataModule:
    options = {
        key.removeprefix("data."): x for key, x in settings.items() if key.startswith("data.")
    }
    if isinstance(data, DescribedDataModule) and not options:
        return data
    if isinstance(data, DescribedDataModule) or not isinstance(data, Mapping | LightningDataModule):
        raise InputError(
            "data must be a preset, a mapping such as {'train': dataset}, or a LightningDataModule "
            f"without data.* overrides, got {type(data).__name__}"
        )
    try:
        datamodule = UserData.wrap(data, **options)
    except TypeError as error:
        raise InputError(f"invalid data option: {error}") from error
    if isinstance(model, nn.Module):
        # The user's transforms already make the input that their network expects.
        datamodule.normalize = False
        datamodule.count_logits = lambda images: _count_logits(model, images)
    return datamodule


def _count_logits(network: nn.Module, images: Tensor) -> int:
    try:
        with torch.no_grad(), evaluation_mode(network):
            return extract_logits(network.cpu()(images)).shape[1]
    except RuntimeError as error:
        raise InputError(
            f"the model cannot take images of shape {tuple(images.shape)}: {error}"
        ) from error


def _get_preset_task(name: str) -> str:
    class_path = read_yaml_mapping(find_preset(name, "data")).get("data", {}).get("class_path", "")
    return "segmentation" if class_path.startswith("data_modules.scenes.") else "classification"


def _format_settings(settings: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the settings as parser options, and the trainer arguments that are objects."""
    options = []
    trainer_objects = {}
    for key, value in settings.items():
        try:
            text = (
                os.fspath(value)
                if isinstance(value, str | Path)
                else json.dumps(value, default=os.fspath)
            )
            options.append(f"--{key}={text}")
        except TypeError as error:
            if not key.startswith("trainer."):
                raise InputError(
                    f"{key} must be a plain value, got {type(value).__name__}"
                ) from error
            trainer_objects[key.removeprefix("trainer.")] = value
    return options, trainer_objects

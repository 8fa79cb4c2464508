"""Testing and auditing a stored run, without importing anything that its directory names."""

import json
import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_rotinv.errors import InputError
from lit_rotinv.models.checkpoint import load_model
from lit_rotinv.presets import list_presets, read_yaml_mapping
from lit_rotinv.tracking.run_directory import RunDirectory
from lit_rotinv.training.arguments import CONFIG_FLAGS
from lit_rotinv.training.config import TASK_CLASS_PATHS, TrainingConfig

log = logging.getLogger(__name__)
# A run directory must not choose where files are written, or which code runs.
UNTRUSTED_KEYS = ("class_path", "cache_dir", "num_workers", "augmentation")
# A test uses the split that these once produced.
SPLIT_KEYS = ("train_list", "val_list", "test_list", "group_by", "val_aoi", "test_aoi")


def load_run(
    run_dir: Path, overrides: list[str], test_only: bool = True, network: str | None = None
) -> TrainingConfig:
    """Return a run's configuration, whose task holds its best model.

    Args:
        run_dir: The run's directory.
        overrides: Options of `fit`, such as other data.
        test_only: If True, the data use the run's classes and leave out what it has seen.
        network: The class path of a user's network.
    """
    model = load_model(run_dir, network)
    directory = RunDirectory(run_dir)
    stored = directory.read_file("config.yaml")
    arguments = [f"--model={TASK_CLASS_PATHS[model.data.task]}", f"--model.name={model.name}"]
    arguments.append(
        f"--model.sweep_size={json.dumps(_get_init_args(stored, 'model').get('sweep_size'))}"
    )
    flags = {word.partition("=")[0] for word in overrides}
    has_new_data = bool(flags & {*CONFIG_FLAGS, "--data"})
    if not has_new_data:
        arguments += ["-c", _find_data_preset(stored, run_dir)]
        omitted = UNTRUSTED_KEYS + SPLIT_KEYS * test_only + ("aoi",) * ("--data.labels" in flags)
        for key, value in _get_init_args(stored, "data").items():
            if key.isidentifier() and key not in omitted and value is not None:
                text = value if isinstance(value, str) else json.dumps(value)
                arguments.append(f"--data.{key}={text}")
    config = TrainingConfig(arguments + overrides)
    config.resolve_model()
    config.task.model = model.replace_options(config.task.options)
    # Only the user, and not a run directory, may ask for a download.
    config.datamodule.may_download = has_new_data or "--data.root" in flags
    split = directory.read_file("split.json") if directory.has_file("split.json") else {}
    if test_only:
        config.datamodule.configure_for_evaluation(model.data, split, model.lineage)
    else:
        config.datamodule.configure_for_resume(model.data, split)
    return config


def _get_init_args(config: dict[str, Any], section: str) -> dict[str, Any]:
    return config.get(section, {}).get("init_args", {})


def _find_data_preset(config: dict[str, Any], run_dir: Path) -> str:
    """Return the bundled preset whose class has the name of the run's data class."""
    class_path = str(config.get("data", {}).get("class_path"))
    for name, path in list_presets("data").items():
        if (
            read_yaml_mapping(path)["data"]["class_path"].rpartition(".")[2]
            == class_path.rpartition(".")[2]
        ):
            return name
    raise InputError(
        f"{run_dir / 'config.yaml'}: its data, {class_path}, are not a preset, and are not "
        "imported from a run. Name the data with -c or --data CLASS_PATH"
    )


def evaluate_run(
    run_dir: Path, overrides: list[str], network: str | None = None
) -> tuple[str, dict[str, float]]:
    """Return a run's model name and test scores. Only the first process gets scores."""
    config = load_run(run_dir, overrides, network=network)
    info = config.datamodule.info
    trainer = config.create_trainer([])
    trainer.test(config.task, datamodule=config.datamodule, verbose=False)
    if not trainer.is_global_zero:
        return config.task.name, {}
    log.info("Tested on %d samples of %s.", info.sizes["test"], info.name)
    return config.task.name, config.task.scores


def read_test_samples(
    run_dir: Path, overrides: list[str], limit: int, network: str | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the first `limit` images and labels of a run's test set."""
    images: list[Tensor] = []
    labels: list[Tensor] = []
    for batch in load_run(run_dir, overrides, network=network).datamodule.test_dataloader():
        images += batch.images
        labels += batch.labels
        if len(images) >= limit:
            break
    return images[:limit], labels[:limit]

"""The configuration of a run: LightningCLI's parser, with presets by name."""

import logging
import math
import re
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_rotinv.errors import InputError, check_range
from lit_rotinv.hardware import select_training_precision
from lit_rotinv.models.registry import MODELS, get_model_spec, import_model
from lit_rotinv.presets import list_presets
from lit_rotinv.tasks.base import Task
from lit_rotinv.tasks.classification import Classification
from lit_rotinv.tasks.segmentation import Segmentation
from lit_rotinv.tracking.run_directory import SUMMARY_SUFFIX
from lit_rotinv.training.arguments import resolve_preset_arguments
from lit_rotinv.training.callbacks import AtomicCheckpointIO, ExitOnSignal
from lit_rotinv.training.data import DescribedDataModule
from lit_rotinv.training.layer_sync import TimmSyncBatchNorm
from lit_rotinv.training.progress_bar import ProgressBar
from lit_rotinv.training.user_data import UserData

TASK_CLASS_PATHS = {x.task: f"{x.__module__}.{x.__name__}" for x in (Classification, Segmentation)}
TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": 30,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
# The trainer arguments that `create_trainer` sets, with their defaults in the parser.
FIXED_TRAINER_ARGUMENTS = {
    "logger": None,
    "enable_checkpointing": None,
    "use_distributed_sampler": True,
}
# Lightning's advice that does not apply here: batches come from memory or a mapped file,
# evaluation is divided exactly and summed by torchmetrics, and runs log once an epoch.
SUPPRESSED_WARNINGS = (
    ".*does not have many workers",
    ".*smaller than the logging interval",
    ".*sync_dist=True",
    ".*it is recommended to use `Trainer.devices=1",
    ".*LightningCLI's args parameter",
    ".*`srun` command is available",
    ".*LeafSpec",
    ".*Grad strides do not match bucket view",
    ".*module.s. in eval mode at the start of training",
)


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise one message, without the usage text that jsonargparse would print before it."""
        # For a class's argument, jsonargparse wraps the cause in a list of the types it tried.
        cause = re.search(
            r"Errors:\s+- (.*?)\s+- Expected a <class 'NoneType'>", message, re.DOTALL
        )
        message = " ".join(cause[1].split()) if cause else message
        if "required" in message and (missing := re.search(r"\b(root|images|labels)\b", message)):
            message = f"--data.{missing[1]} is required"
        raise InputError(message) from ex


class TrainingConfig(LightningCLI):
    """Parses `arguments` into a `task`, a `datamodule` and a `config_dict`.

    Args:
        arguments: The arguments of `rotinv fit`.
        trainer_objects: Trainer arguments that are Python objects, such as callbacks.
    """

    datamodule: DescribedDataModule

    def __init__(self, arguments: list[str], trainer_objects: dict[str, Any] | None = None) -> None:
        for message in SUPPRESSED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        self.arguments = resolve_preset_arguments(arguments)
        self.trainer_objects = trainer_objects or {}
        self.has_custom_augmentation = False
        description = (
            "Train a model and test it under rotation. Give a model and a data preset, or YAML "
            f"files, with -c. Models: {', '.join(list_presets('model'))}. "
            f"Data: {', '.join(list_presets('data'))}. --print_config shows all their settings."
        )
        super().__init__(
            Task, LightningDataModule, save_config_callback=None, trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0, subclass_mode_model=True, subclass_mode_data=True,
            parser_class=_Parser, parser_kwargs={"prog": "rotinv fit", "description": description},
            args=self.arguments.resolved, run=False, auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )  # fmt: skip

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--run_dir",
            type=Path | None,
            help="The run's directory; the same command resumes it. By default a new one in runs/.",
        )
        parser.add_argument(
            "--overwrite",
            action="store_true",
            help="Replace a run of other settings, data or code, once the new one has finished.",
        )
        parser.add_argument(
            "--summary",
            type=Path | None,
            help="Copy the finished run's settings and scores to this NAME.summary.json file.",
        )
        parser.add_argument(
            "--early_stopping",
            type=int | None,
            help="Stop after this many validations without a better score.",
        )
        parser.add_argument(
            "--min_train_steps",
            type=int,
            default=0,
            help="Unless you set a limit on epochs or steps, small data get at least this many.",
        )

    def instantiate_classes(self) -> None:
        for key, default in FIXED_TRAINER_ARGUMENTS.items():
            if self.config.trainer[key] != default or key in self.trainer_objects:
                raise InputError(f"--trainer.{key} cannot be changed, because rotinv sets it")
        if self.config.trainer.fast_dev_run:
            raise InputError("for a short trial use --trainer.max_steps, not fast_dev_run")
        if not self.config.data:
            raise InputError(f"give one data preset with -c: {', '.join(list_presets('data'))}")
        check_range("early_stopping", self.config.early_stopping, 1)
        for section in (self.config.model, self.config.data):
            for key, value in section.get("init_args", {}).items():
                section.init_args[key] = _make_absolute(value)
        # jsonargparse turns the null of `--model.options.mode null` into this string.
        options = self.config.model.init_args.options or {}
        options |= {key: None for key, value in options.items() if value == "None"}
        self.config_dict: dict[str, Any] = yaml.safe_load(
            self.parser.dump(self.config, skip_none=False)
        )
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:
            # jsonargparse wraps a constructor's error in a list of the types that it tried.
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise
        self.task: Task = self.config_init.model
        data = self.config_init.data
        self.datamodule = data if isinstance(data, DescribedDataModule) else UserData.wrap(data)
        self.seed: int = self.config.seed_everything
        self.run_dir: Path | None = self.config.run_dir
        self.overwrite: bool = self.config.overwrite
        self.summary_path: Path | None = self.config.summary
        if self.summary_path and not self.summary_path.name.endswith(SUMMARY_SUFFIX):
            raise InputError(f"--summary must end in {SUMMARY_SUFFIX}, got {self.summary_path}")

    @property
    def has_user_code(self) -> bool:
        """Whether the network, the data, the augmentation or a trainer object is the user's."""
        return (
            not self.task.model.spec.module_name
            or isinstance(self.datamodule, UserData)
            or self.has_custom_augmentation
            or bool(self.trainer_objects)
        )

    def resolve_model(self) -> None:
        """Import the model if its name is a class path, and check that it suits the data."""
        task = self.task
        if task.user_network is None:
            if task.name not in MODELS and "." in task.name:
                import_model(task.name, task.task)
            model_task = get_model_spec(task.name).task
            for data_task in {task.task, getattr(self.datamodule, "task", task.task)} - {
                model_task
            }:
                raise InputError(
                    f"{task.name} is a model for {model_task}, but the data are for {data_task}"
                )

    def adjust_default_epochs(self) -> None:
        """Raise the default number of epochs, to reach `max_steps` or else `min_train_steps`."""
        trainer = self.config_init.trainer
        if self.arguments.is_set("trainer", "max_epochs") or trainer.max_epochs < 1:
            return
        world_size = self.create_trainer([]).world_size
        batch_count = self.datamodule.get_steps_per_epoch(world_size)
        target = self.config.min_train_steps
        keys = ["max_epochs", "check_val_every_n_epoch"]
        if trainer.max_steps > 0:
            target = trainer.max_steps * trainer.accumulate_grad_batches
            # With another validation interval, a larger `max_steps` would not extend the run.
            keys = ["max_epochs"]
        factor = math.ceil(target / (trainer.max_epochs * batch_count))
        for key in keys:
            if factor > 1 and trainer[key] and not self.arguments.is_set("trainer", key):
                trainer[key] = self.config_dict["trainer"][key] = trainer[key] * factor

    def create_trainer(self, callbacks: list[Callback], **overrides: Any) -> Trainer:
        """Return the configured trainer, with the precision and batch norm for the hardware."""
        trainer_kwargs = self.config_init.trainer.as_dict() | self.trainer_objects
        plugins = [AtomicCheckpointIO(), *_as_list(trainer_kwargs["plugins"])]
        # torchrun takes precedence inside a SLURM job, as in Lightning's own detection.
        if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
            # Lightning's requeueing writes checkpoints of its own; rerunning the job resumes it.
            plugins.append(SLURMEnvironment(auto_requeue=False))
        use_cuda = trainer_kwargs["accelerator"] != "cpu" and torch.cuda.is_available()
        if use_cuda:
            # Lightning applies this only under DDP, and torch's layer needs CUDA.
            plugins.append(TimmSyncBatchNorm())
        elif trainer_kwargs["accelerator"] == "auto":
            trainer_kwargs["accelerator"] = "cpu"
        if trainer_kwargs["enable_progress_bar"] is not False:
            callbacks = [*callbacks, ProgressBar()]
        trainer_kwargs |= {
            "precision": trainer_kwargs["precision"]
            or select_training_precision(trainer_kwargs["accelerator"]),
            "callbacks": [*_as_list(trainer_kwargs["callbacks"]), ExitOnSignal(), *callbacks],
            "plugins": plugins,
            "logger": False,
            "enable_checkpointing": any(isinstance(x, Checkpoint) for x in callbacks),
            "use_distributed_sampler": False,
            "sync_batchnorm": False,
        }
        try:
            return Trainer(**trainer_kwargs | overrides)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"invalid trainer settings: {error}") from error


def _make_absolute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_make_absolute, value))
    return value.expanduser().absolute() if isinstance(value, Path) else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

"""Callbacks and plugins that let a run stop at any moment, and resume to the same weights."""

import io
import math
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import write_bytes
from lit_rotinv.models.checkpoint import read_checkpoint
from lit_rotinv.tasks.base import Task

# Rewriting the checkpoint after each of many short epochs would cost more than it protects.
SAVE_INTERVAL_SECONDS = 2


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a checkpoint atomically."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_bytes(path, buffer.getvalue())


class AtomicCheckpointIO(TorchCheckpointIO):
    """Checkpoints that are complete or absent, and that execute no code when read."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class ExitOnSignal(Callback):
    """Exits with 143 on SIGTERM. Lightning exits with 0, so DVC would record a finished run."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        if trainer.received_sigterm:
            sys.exit(128 + signal.SIGTERM)

    on_validation_start = on_test_start = on_train_start


class EpochSeed(Callback):
    """Seeds each epoch, so that a resumed one draws the dropout of an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        torch.manual_seed(hash((self.seed, trainer.current_epoch, trainer.global_rank)))


class FiniteCheck(Callback):
    """Stops a diverged run before a checkpoint is written. `Checkpoint` callbacks run last."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sums = torch.stack([parameter.sum() for parameter in pl_module.parameters()])
        if not sums.isfinite().all():
            raise InputError(
                f"the loss is NaN or infinite in epoch {trainer.current_epoch + 1}. Lower "
                f"--model.lr; the checkpoints in {trainer.default_root_dir} are from before it"
            )

    on_train_epoch_end = on_validation_end


class BestCheckpoint(Checkpoint):
    """Keeps the weights with the best validation score; the later ones on a tie.

    Lightning's ModelCheckpoint forgets its best score when a run directory is moved.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best: dict[str, float] = {}
        self.validated_step = -1

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validated_step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]
        self.validated_step = state_dict["validated_step"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        task = cast(Task, pl_module)
        name = f"val/{task.model.data.score_name}"
        self.validated_step = trainer.global_step
        if task.scores[name] >= self.best.get(name, -math.inf):
            self.best = {name: task.scores[name]}
            trainer.save_checkpoint(self.path, weights_only=True)


class LastCheckpoint(Checkpoint):
    """Keeps the state to resume from, at the end of an epoch."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.save_time = -math.inf

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.broadcast(time.monotonic() - self.save_time > SAVE_INTERVAL_SECONDS):
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run does not log these steps again, so they are persisted first.
        for logger in trainer.loggers:
            logger.finalize("running")
        trainer.save_checkpoint(self.path, weights_only=False)
        self.save_time = time.monotonic()

"""Describing a run in its directory and in MLflow."""

import logging
import math
import tempfile
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_rotinv.datasets.info import Batch
from lit_rotinv.errors import InputError
from lit_rotinv.hardware import describe_machine
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.models.migrations import FORMAT_VERSION
from lit_rotinv.tasks.base import Task
from lit_rotinv.tracking.logged_model import save_model
from lit_rotinv.tracking.logger import UNSENT_FILE, RunLogger, get_git_tags
from lit_rotinv.tracking.run_directory import RUN_FILES, RunDirectory
from lit_rotinv.tracking.settings import describe_variant, flatten_config, get_settings
from lit_rotinv.tracking.store import Store
from lit_rotinv.training.config import TrainingConfig

log = logging.getLogger(__name__)
SAMPLE_COUNT = 6
SAMPLE_SIZE = 384
SAMPLE_INTERVAL_SECONDS = 30


class SamplePredictions(Callback):
    """Logs a figure of the first validation samples as training goes on, and at its end."""

    def __init__(self) -> None:
        self.samples: list[tuple[Tensor, Tensor, Tensor]] = []
        self.log_time = time.monotonic()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.samples = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *args: Any
    ) -> None:
        for sample in zip(
            batch.images, batch.labels, [] if outputs is None else outputs, strict=False
        ):
            if len(self.samples) < SAMPLE_COUNT:
                cropped = (
                    x[..., :SAMPLE_SIZE, :SAMPLE_SIZE] if sample[1].ndim else x for x in sample
                )
                image, target, predicted = (tensor.to("cpu", copy=True) for tensor in cropped)
                self.samples.append((image, target, predicted))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if time.monotonic() - self.log_time > SAMPLE_INTERVAL_SECONDS:
            self.on_test_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from lit_rotinv.evaluation.figures import plot_predictions  # Imports matplotlib.

        if self.samples and trainer.is_global_zero and isinstance(trainer.logger, RunLogger):
            figure = plot_predictions(self.samples, cast(Task, pl_module).model.data)
            trainer.logger.log_figure(figure, "predictions", f"step_{trainer.global_step:07}.png")
        self.samples = []
        self.log_time = time.monotonic()


class LearningCurve(Callback):
    """Keeps the step, the training loss and the score of each validation, across resumes."""

    def __init__(self) -> None:
        self.columns: dict[str, list[float]] = {"steps": [], "losses": [], "scores": []}

    def state_dict(self) -> dict[str, Any]:
        return self.columns

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.columns = state_dict

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        task = cast(Task, pl_module)
        score = task.scores[f"val/{task.model.data.score_name}"]
        loss = task.compute_epoch_loss()
        if not math.isfinite(loss):
            return
        self.columns["steps"].append(trainer.global_step)
        self.columns["losses"].append(round(loss, 5))
        self.columns["scores"].append(round(score, 5))


def start_recording(
    directory: RunDirectory, config: TrainingConfig, trainer: Trainer, code: str, mode: str
) -> None:
    """Open the MLflow run, attach the trainer's logger to it, and write the run's description.

    Args:
        directory: The run directory.
        config: The configuration.
        trainer: The trainer, whose logger is a `RunLogger`.
        code: The code fingerprint.
        mode: `start`, `resume` or `extend`.
    """
    info = config.datamodule.info
    git_tags = get_git_tags()
    commit = git_tags.get("mlflow.source.git.commit", "")
    record: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "variant": describe_variant(config.config_dict),
        "data": asdict(info),
        "code": code,
        "commit": commit + "-dirty" * (git_tags.get("git_dirty") == "True"),
        "hardware": describe_machine(trainer.strategy.root_device, trainer.world_size),
        "precision": trainer.precision,
    }
    tags = git_tags | {
        "model": config.task.name,
        "variant": record["variant"],
        "data": info.name,
        "train_size": str(info.sizes["train"]),
        "seed": str(config.seed),
        "task": info.task,
        "data_fingerprint": info.fingerprint,
        "hardware": record["hardware"],
        "mlflow.source.name": "rotinv fit",
    }
    options = {f"model.options.{key}": value for key, value in config.task.model.options.items()}
    params = get_settings(config.config_dict) | options | {"trainer.precision": trainer.precision}
    name = f"{record['variant']} · {info.name} {info.sizes['train']} · seed {config.seed}"
    if mode != "start":
        record = directory.read_file("run.json")
    store = Store()
    # MLflow's parameters are immutable, so an extended run gets a new run there.
    run_id = store.start_run(name, tags, params, record["mlflow_run"] if mode == "resume" else None)
    flat = flatten_config(config.config_dict)
    location = str(flat.get("data.root") or flat.get("data.images") or info.name)
    profile = {"sizes": info.sizes, "classes": info.classes, "band_count": len(info.mean)}
    store.log_dataset(run_id, info.name, info.fingerprint, location, profile)
    if mode == "start":
        directory.remove_files()
    (directory.path / "metrics.json").unlink(missing_ok=True)
    directory.write_file("run.json", record | {"mlflow_run": run_id})
    if mode != "resume":
        transient = ("run_dir", "overwrite", "summary", "min_train_steps")
        directory.write_file(
            "config.yaml", {k: v for k, v in config.config_dict.items() if k not in transient}
        )
    if mode == "start":
        config.datamodule.write_split(directory.path)
    cast(RunLogger, trainer.logger).attach(store, run_id, directory)


def upload_results(
    directory: RunDirectory, model: NormalizedModel, logger: RunLogger | None
) -> None:
    """Complete the MLflow run of a finished run. If that fails, the next `fit` does it."""
    metrics = directory.read_file("metrics.json")
    details = directory.read_file("details.json")
    record = directory.read_file("run.json")
    run_id = record["mlflow_run"]
    step = metrics["train/steps"]
    score_name = model.data.score_name
    try:
        if logger is None:
            logger = RunLogger()
            logger.attach(Store(), run_id, directory)
        store = logger.store
        assert store is not None
        logger.next_write_time = math.inf
        logger.log_metrics(
            {f"{k}_best" if k.startswith("val/") else k: v for k, v in metrics.items()}, step
        )
        for angle, score in zip(details.get("angles", []), details.get("scores", []), strict=True):
            logger.log_metrics({f"by_angle/{score_name}": score}, angle)
        store.log_metrics(run_id, logger.pending)
        keys = (score_name, f"{score_name}_right_angles", "drop_percent", "changed_percent")
        columns = {key: [metrics[f"test/{key}"]] for key in keys}
        store.log_table(run_id, "rotation_drop.json", {"model": [record["variant"]]} | columns)
        names = [name for name in RUN_FILES if name not in ("last.ckpt", UNSENT_FILE)]
        store.log_files(
            run_id, [directory.path / name for name in names if directory.has_file(name)]
        )
        with tempfile.TemporaryDirectory() as scratch:
            try:
                # MLflow warns without an input example, whose check would load the model again.
                with warnings.catch_warnings(action="ignore"):
                    save_model(model, directory.path / "best.ckpt", Path(scratch, "model"))
            except Exception as error:  # A user's network can fail to pickle in any way.
                log.warning("MLflow gets the checkpoint, but no model: %s", error)
            else:
                store.log_model(run_id, Path(scratch, "model"), step)
        store.finish_run(run_id, "FINISHED")
    except InputError as error:
        log.warning("The run is finished; repeat the command to send it to MLflow: %s", error)
    else:
        (directory.path / UNSENT_FILE).unlink(missing_ok=True)

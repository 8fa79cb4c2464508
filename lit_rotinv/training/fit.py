"""Training or resuming a run, and then testing its best checkpoint."""

import logging
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, Timer

from lit_rotinv.errors import InputError
from lit_rotinv.hardware import get_launcher_ranks
from lit_rotinv.models.checkpoint import (
    NormalizedModel,
    evaluation_mode,
    get_checkpoint_path,
    get_model_weights,
    load_model,
    read_checkpoint,
    read_non_default_options,
)
from lit_rotinv.models.migrations import FORMAT_VERSION, migrate_data_info
from lit_rotinv.tracking.code_fingerprint import compute_code_fingerprint
from lit_rotinv.tracking.logger import UNSENT_FILE, RunLogger
from lit_rotinv.tracking.run_directory import (
    REPLACEMENT_DIRECTORY,
    RunDirectory,
    create_unique_directory,
)
from lit_rotinv.tracking.settings import compare_settings, is_extension
from lit_rotinv.tracking.summary import Summary
from lit_rotinv.training.callbacks import BestCheckpoint, EpochSeed, FiniteCheck, LastCheckpoint
from lit_rotinv.training.config import TrainingConfig
from lit_rotinv.training.recording import (
    LearningCurve,
    SamplePredictions,
    start_recording,
    upload_results,
)
from lit_rotinv.training.tile_selection import TileSelection

log = logging.getLogger(__name__)
# Tells the processes that Lightning starts which new directory the first one created.
RUN_DIR_VARIABLE = "ROTINV_RUN_DIR"


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        run_dir: Its directory.
        metrics: The content of its `metrics.json`. Empty on all but the first process.
        model: Its best model in eval mode, as `load` returns it.
    """

    run_dir: Path
    metrics: dict[str, float]
    model: NormalizedModel


def is_global_zero() -> bool:
    """Return whether this is the first process of the job, before a trainer exists."""
    return getattr(rank_zero_only, "rank", 0) == 0


def run_training(config: TrainingConfig) -> Run:
    """Train, resume, extend or replace the run that `config` describes, as its directory requires.

    Raises:
        InputError: The data or options are invalid, or the directory holds another run.
    """
    _prepare(config)
    directory = RunDirectory(config.run_dir or _create_run_directory(config))
    with directory.lock() if is_global_zero() else ExitStack():
        directory.check_ownership()
        code = _compute_code_fingerprint(config)
        work_directory = directory
        mode = _select_mode(directory, config, code)
        if mode == "start" and directory.has_results:
            work_directory = RunDirectory(directory.path / REPLACEMENT_DIRECTORY)
            mode = _select_mode(work_directory, config, code)
        logger = None
        if mode == "finished":
            log.info("%s is finished already.", directory.path)
            config.task.model = load_model(directory.path, config.task.user_network)
        else:
            logger = _train(work_directory, config, code, mode)
        model = config.task.model.cpu().eval()
        if not is_global_zero():
            return Run(directory.path, {}, model)
        if work_directory.has_file(UNSENT_FILE):
            upload_results(work_directory, model, logger)
        directory.promote_replacement()
        if config.summary_path:
            Summary.from_run(directory).write(config.summary_path)
        return Run(directory.path, directory.read_file("metrics.json"), model)


def _prepare(config: TrainingConfig) -> None:
    """Load the data and build the model. Every invalid option fails here, before any write."""
    task = config.task
    data = config.datamodule
    config.resolve_model()
    if (
        task.init_from
        and config.run_dir
        and get_checkpoint_path(task.init_from).resolve().parent == config.run_dir.resolve()
    ):
        raise InputError(
            f"{config.run_dir}: is both --model.init_from and --run_dir; choose another --run_dir"
        )
    if source := task.load_source_model():
        data.lineage = source.lineage.without_test()
    stored = RunDirectory(config.run_dir) if config.run_dir and not config.overwrite else None
    record = (
        stored.read_file("run.json")
        if stored and stored.has_results and stored.has_file("run.json")
        else {}
    )
    if stored and record.get("format", FORMAT_VERSION) < FORMAT_VERSION:
        split = stored.read_file("split.json") if stored.has_file("split.json") else {}
        data.configure_for_resume(migrate_data_info(record["data"], record["format"]), split)
    else:
        _ = data.info
        config.adjust_default_epochs()
    _keep_stored_options(config, stored)
    task.build_model(data.info, load_weights=False)
    config.create_trainer([])
    _check_forward_pass(task.model)


def _keep_stored_options(config: TrainingConfig, stored: RunDirectory | None) -> None:
    """Resume a run, or repeat it from its config.yaml, with the defaults that it had."""
    task = config.task
    resumed = [stored.path / "last.ckpt"] if stored and stored.has_file("last.ckpt") else []
    repeated = [
        path.with_name("best.ckpt") for path in config.arguments.files if path.name == "config.yaml"
    ]
    for path in filter(Path.is_file, resumed or repeated):
        try:
            name, options = read_non_default_options(path)
        except InputError:
            # `_select_mode` reports a corrupt checkpoint if the run needs it.
            continue
        if name == task.name and options.keys() - task.options.keys():
            task.options = options | task.options
            if not resumed:
                config.config_dict["model"]["init_args"]["options"] = task.options


def _check_forward_pass(model: NormalizedModel) -> None:
    info = model.data
    size = info.image_size or info.crop_size
    expected = (2, len(info.classes), *[size] * (2 * info.is_segmentation))
    try:
        with torch.no_grad(), evaluation_mode(model), torch.compiler.set_stance("force_eager"):
            shape = model.cpu()(torch.zeros(2, len(model.mean), size, size)).shape
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(
            f"{model.name} cannot take {len(model.mean)}×{size}×{size} images: {error}"
        ) from error
    if shape != expected:
        raise InputError(f"{model.name} must return logits of shape {expected}, got {tuple(shape)}")


def _create_run_directory(config: TrainingConfig) -> Path:
    if not is_global_zero() and RUN_DIR_VARIABLE in os.environ:
        return Path(os.environ[RUN_DIR_VARIABLE])
    if get_launcher_ranks()[1] > 1:
        raise InputError("under torchrun or SLURM, give --run_dir, so that all processes share it")
    name = f"{config.task.name}-{config.datamodule.info.name}-seed{config.seed}"
    path = create_unique_directory(Path("runs"), re.sub(r"[^\w.-]+", "_", name))
    os.environ[RUN_DIR_VARIABLE] = str(path)
    return path


def _compute_code_fingerprint(config: TrainingConfig) -> str:
    modules = [type(part).__module__ for part in (config.task, config.datamodule)]
    return compute_code_fingerprint([*modules, config.task.model.spec.module_name])


def _select_mode(directory: RunDirectory, config: TrainingConfig, code: str) -> str:
    """Return `start`, `resume`, `extend` or `finished`. Replacing a run needs `overwrite`."""
    if not directory.has_results:
        return "start"
    try:
        record = directory.read_file("run.json")
        differences = compare_settings(directory.read_file("config.yaml"), config.config_dict)
        causes = [f"{key} was {old}, now {new}" for key, (old, new) in differences.items()]
        is_same_data = record["data"]["fingerprint"] == config.datamodule.info.fingerprint
        for name in filter(directory.has_file, ("best.ckpt", "last.ckpt")):
            read_checkpoint(directory.path / name)
    except InputError as error:
        if config.overwrite:
            return "start"
        raise InputError(f"{error}. Replace the run with --overwrite") from error
    # The user's own code is not part of the fingerprint, so it may have changed.
    is_same_code = record["code"] == code and not config.has_user_code
    if config.overwrite and (causes or not is_same_data or not is_same_code):
        return "start"
    if is_same_data and is_extension(differences) and directory.has_file("last.ckpt"):
        return "extend"
    if causes or not is_same_data:
        raise InputError(
            f"{directory.path} holds another run ({'; '.join(causes) or 'the data have changed'}). "
            "Choose another --run_dir, or replace that run with --overwrite"
        )
    return "finished" if directory.has_file("metrics.json") else "resume"


def _train(directory: RunDirectory, config: TrainingConfig, code: str, mode: str) -> RunLogger:
    task = config.task
    data = config.datamodule
    is_resumed = mode != "start" and directory.has_file("last.ckpt")
    if not is_resumed:
        torch.manual_seed(config.seed)
        try:
            task.build_model(data.info)
        except OSError as error:
            raise InputError(
                f"the pretrained weights could not be downloaded ({error}). Offline, choose a "
                "model without them, or set --model.options.pretrained false"
            ) from error
    task.model.lineage = data.lineage
    task.train()
    logger = RunLogger()
    timer = Timer(config.config_init.trainer.max_time)
    best = BestCheckpoint(directory.path / "best.ckpt")
    last = LastCheckpoint(directory.path / "last.ckpt")
    callbacks: list[Callback] = [EpochSeed(config.seed), timer, FiniteCheck(), SamplePredictions()]
    if check_count := config.config.early_stopping:
        monitor = f"val/{data.info.score_name}"
        callbacks.append(
            EarlyStopping(monitor, patience=check_count, mode="max", check_on_train_epoch_end=False)
        )
    curve = LearningCurve()
    callbacks += [curve, TileSelection(best.path), best, last]
    trainer = config.create_trainer(
        callbacks, logger=logger, default_root_dir=directory.path, max_time=None
    )
    if is_global_zero():
        start_recording(directory, config, trainer, code, mode)
        log.info("%s %s", "Resuming" if is_resumed else "Training into", directory.path)
    try:
        trainer.fit(task, datamodule=data, ckpt_path=last.path if is_resumed else None)
        if best.validated_step != trainer.global_step:
            trainer.validate(task, datamodule=data, verbose=False)
        trainer.strategy.barrier()
        task.model.load_state_dict(get_model_weights(read_checkpoint(best.path)))
        trainer.test(task, datamodule=data, verbose=False)
    except BaseException as error:
        if logger.store and not logger.is_unreachable:
            with suppress(InputError):
                logger.store.finish_run(
                    logger.run_id, "FAILED" if isinstance(error, Exception) else "KILLED"
                )
        # Lightning turns Ctrl-C into exit status 1, which would also end a Python session.
        if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    if is_global_zero():
        cost = {
            "parameters": sum(parameter.numel() for parameter in task.parameters()),
            "train/steps": trainer.global_step,
            "train/seconds": round(timer.time_elapsed(), 1),
        }
        directory.write_file("details.json", task.details | {"learning_curve": curve.columns})
        logger.save_pending()
        # Written last, because it marks the run as finished.
        directory.write_file("metrics.json", task.scores | best.best | cost)
    return logger

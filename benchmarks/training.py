"""The training step of `rotinv fit`, against a bare loop over the same batches."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

import lit_rotinv
from benchmarks.baseline_training import measure_bare_loop
from benchmarks.timing import Row, make_row, synchronize_device
from lit_rotinv.datasets.info import Batch
from lit_rotinv.tasks.base import Task

PRESETS = (("nin_schmid", "digits"), ("unet_ring", "synthetic_scenes"))
WARM_UP_COUNT = 5


class StepRecorder(Callback):
    """Keeps the batches, and times everything from the end of the warm-up to the last step."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.times: list[float] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *args: Any
    ) -> None:
        self.task = cast(Task, pl_module)
        self.batches.append(batch)
        if len(self.batches) in (WARM_UP_COUNT, trainer.max_steps):
            synchronize_device()
            self.times.append(time.perf_counter())


def _measure_step_seconds(model: str, data: str, step_count: int) -> tuple[float, float]:
    """Return the seconds per step of `fit`, and of the bare loop."""
    recorder = StepRecorder()
    overrides = {
        "trainer.callbacks": [recorder],
        "trainer.max_steps": WARM_UP_COUNT + step_count,
        "trainer.max_epochs": -1,
        "min_train_steps": 0,
        # Validation and the test then run only after the last step.
        "trainer.check_val_every_n_epoch": 10**6,
        "trainer.limit_val_batches": 1,
        "trainer.limit_test_batches": 1,
        "model.sweep_size": 0,
    }
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        lit_rotinv.fit(model, data, run_dir="run", overrides=overrides)
    start_time, end_time = recorder.times
    bare_seconds = measure_bare_loop(recorder.task, recorder.batches, WARM_UP_COUNT)
    return (end_time - start_time) / step_count, bare_seconds / step_count


def benchmark_fit(step_count: int, round_count: int) -> Iterator[Row]:
    """Compare a step of `fit`, with its loading, logging and checkpoints, with a bare one."""
    for model, data in PRESETS:
        pairs = [_measure_step_seconds(model, data, step_count) for _ in range(round_count)]
        title = f"fit {model} on {data}, per step, against a bare loop"
        yield make_row(title, [pair[0] for pair in pairs], [pair[1] for pair in pairs])

"""One bar for the whole of training, and one for the test."""

import sys
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar as BaseProgressBar
from tqdm import tqdm

# The refresh intervals. Each refresh adds a line to a log file.
TERMINAL_SECONDS = 0.2
LOG_SECONDS = 30


class ProgressBar(BaseProgressBar):
    """Counts steps across epochs, so that it can estimate the remaining time."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.bar: tqdm[NoReturn] | None = None

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def _open_bar(self, description: str, total: float, initial: int = 0) -> None:
        interval = TERMINAL_SECONDS if sys.stderr.isatty() else LOG_SECONDS
        self.bar = tqdm(
            desc=description, total=total, initial=initial, unit="step", disable=not self.enabled,
            leave=False, mininterval=interval, maxinterval=2 * LOG_SECONDS, delay=interval,
        )  # fmt: skip

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_bar("Training", trainer.estimated_stepping_batches, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self.bar is not None:
            self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.bar is not None:
            self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_bar("Testing under rotation", sum(trainer.num_test_batches))

    def on_test_batch_end(self, *args: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    on_test_end = on_exception = on_train_end

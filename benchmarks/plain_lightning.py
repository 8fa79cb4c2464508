"""`rotinv fit`, against the same network and data in a plain Lightning script."""

import tempfile
from collections.abc import Iterator
from contextlib import chdir

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lit_rotinv
from benchmarks.timing import Row, make_row
from data_modules.images.mnist import Digits
from lit_rotinv.hardware import select_training_precision

PRESETS = ("nin_schmid", "steerable")


class PlainTask(LightningModule):
    """Cross-entropy and fused AdamW."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def _measure_fit(model: str, step_count: int) -> float:
    overrides = {
        "trainer.max_steps": step_count,
        "trainer.max_epochs": -1,
        "trainer.check_val_every_n_epoch": 10**6,
        "trainer.enable_progress_bar": False,
        "model.optimizer": "adamw",
        "model.sweep_size": 0,
    }
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        run = lit_rotinv.fit(model, "digits", run_dir="run", overrides=overrides)
    return run.metrics["train/seconds"]


def _measure_plain_script(model: str, step_count: int) -> float:
    data = Digits()
    network = lit_rotinv.create_model(model, 1, len(data.info.classes))
    images, labels = data.splits["train"]
    dataset = TensorDataset(images / 255, labels.long())
    loader = DataLoader(dataset, data.batch_size, shuffle=True, drop_last=True)
    timer = Timer()
    trainer = Trainer(
        max_steps=step_count, precision=select_training_precision("auto"), devices=1, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=[timer],
    )  # fmt: skip
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        trainer.fit(PlainTask(network), loader)
    return timer.time_elapsed()


def benchmark_plain_lightning(step_count: int, round_count: int) -> Iterator[Row]:
    """Time the training of each preset, after a short one that loads the kernels."""
    for model in PRESETS:
        pairs = [
            (_measure_fit(model, count), _measure_plain_script(model, count))
            for count in (5, *[step_count] * round_count)
        ][1:]
        title = f"fit {model}, {step_count} steps, against plain Lightning"
        yield make_row(title, [pair[0] for pair in pairs], [pair[1] for pair in pairs])

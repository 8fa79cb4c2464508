"""Choosing the tile size for prediction on the validation data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rotinv.evaluation.metrics import Evaluation
from lit_rotinv.models.checkpoint import read_checkpoint
from lit_rotinv.tasks.segmentation import Segmentation
from lit_rotinv.training.callbacks import write_checkpoint

log = logging.getLogger(__name__)
# A faster layout is selected if it loses at most this much mIoU.
TOLERANCE = 0.005


class TileSelection(Callback):
    """Before the test, stores the fastest accurate tile layout in the checkpoint at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, Segmentation) or not pl_module.max_tile_size:
            return
        model = pl_module.model
        info = model.data
        predictor = pl_module.create_test_predictor()
        tilers = pl_module.list_tilers()
        datamodule: Any = trainer.datamodule  # type: ignore[attr-defined]
        evaluations = [Evaluation(replace(predictor, tiler=tiler), info, "val") for tiler in tilers]
        for batch in datamodule.val_dataloader():
            for evaluation in evaluations:
                evaluation.update(trainer.strategy.batch_to_device(batch))
        scores = [evaluation.compute()[0]["val/miou"] for evaluation in evaluations]
        tiler = [
            t for t, score in zip(tilers, scores, strict=True) if score >= max(scores) - TOLERANCE
        ][-1]
        model.data = replace(info, tile_size=tiler.tile_size, tile_overlap=tiler.overlap)
        if trainer.is_global_zero:
            listing = ", ".join(
                f"{t.tile_size}: {s:.2%}" for t, s in zip(tilers, scores, strict=True)
            )
            log.info("Validation mIoU by tile size: %s. Using %d.", listing, tiler.tile_size)
            write_checkpoint(
                read_checkpoint(self.path) | {"rotinv": model.get_metadata()}, self.path
            )

"""Trains smp's U-Net with torchgeo's task, data sets and sampler, on the split of a run.

It prints the time at the end of training and the validation mIoU, whose computation is not timed.
"""

import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import geopandas
import kornia.augmentation as K
import rasterio
import rasterio.features
import torch
import yaml
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, RandomSampler
from torchgeo.datasets import DeepGlobeLandCover, RasterDataset, stack_samples
from torchgeo.samplers import RandomPatchSampler
from torchgeo.tasks import SemanticSegmentation

from lit_rotinv.hardware import select_training_precision

CROP_SIZE = 96
BATCH_SIZE = 12


class Task(SemanticSegmentation):
    """Adds what torchgeo's data modules do after the transfer, and a decaying learning rate."""

    def __init__(self, info: dict[str, Any]) -> None:
        counts = torch.tensor(info["class_counts"])
        super().__init__(
            "unet", "tu-resnet18", True, num_classes=len(counts),
            class_weights=(counts / counts.sum()).clamp_min(0.005).rsqrt(),
        )  # fmt: skip
        self.normalize = K.Normalize(info["mean"], info["std"])
        self.augment = K.AugmentationSequential(
            K.RandomCrop((CROP_SIZE, CROP_SIZE)), K.RandomHorizontalFlip(), K.RandomVerticalFlip(),
            data_keys=None, keepdim=True,
        )  # fmt: skip

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(self.normalize(images).contiguous(memory_format=torch.channels_last))

    def on_after_batch_transfer(self, batch: dict[str, Any], index: int) -> dict[str, Any]:
        return self.augment({key: batch[key] for key in ("image", "mask")})

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"], fused=True)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.max_steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class MaskDataset(RasterDataset):
    """A label raster."""

    is_image = False


def _rasterize_labels(image_path: str, label_path: str) -> str:
    """Write the mask once. `VectorDataset` would parse the polygons again for every crop."""
    with rasterio.open(image_path) as image:
        grid = {key: image.profile[key] for key in ("width", "height", "crs", "transform")}
        polygons = geopandas.read_file(label_path).to_crs(image.crs).geometry
        mask = rasterio.features.rasterize(
            polygons, image.shape, transform=image.transform, dtype="uint8"
        )
    with rasterio.open("mask.tif", "w", count=1, dtype="uint8", tiled=True, **grid) as output:
        output.write(mask, 1)
    return "mask.tif"


def _create_loader(run: Path, crop_count: int) -> Iterable[Any]:
    arguments = yaml.safe_load((run / "config.yaml").read_bytes())["data"]["init_args"]
    if (run / "split.gpkg").exists():
        mask_path = _rasterize_labels(arguments["images"], arguments["labels"])
        dataset = RasterDataset([arguments["images"]]) & MaskDataset([mask_path])
        area = geopandas.read_file(run / "split.gpkg").query("split == 'train'").to_crs(dataset.crs)
        sampler = RandomPatchSampler(
            dataset, size=CROP_SIZE, length=crop_count, roi=area.union_all(), generator=0
        )
        return DataLoader(dataset, BATCH_SIZE, sampler=sampler, collate_fn=stack_samples)
    for name in json.loads((run / "split.json").read_bytes())["train"]:
        for kind, file_name in (("images", name), ("masks", name.replace("sat.jpg", "mask.png"))):
            link = Path("data", "training_data", kind, file_name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(arguments["root"], file_name))
    scenes = list(map(DeepGlobeLandCover(".").__getitem__, range(len(list(link.parent.iterdir())))))
    return DataLoader[Any](scenes, BATCH_SIZE, sampler=RandomSampler(scenes, True, crop_count))  # type: ignore[arg-type]


def _score_validation(task: Task, run: Path) -> float:
    from lit_rotinv.evaluation.metrics import Evaluation
    from lit_rotinv.evaluation.rotations import Predictor
    from lit_rotinv.inference.engine import Engine
    from lit_rotinv.inference.tiler import OVERLAP, Tiler
    from lit_rotinv.training.stored_run import load_run

    data = load_run(run, [], test_only=False).datamodule
    engine = Engine(task.cpu().eval(), torch.device("cpu"), mirror_nodata=True)
    predictor = Predictor(engine, Tiler(512, OVERLAP), len(data.info.classes))
    evaluation = Evaluation(predictor, data.info, "val")
    for batch in data.val_dataloader():
        evaluation.update(batch)
    return evaluation.compute()[0]["val/miou"]


def main(run: Path, step_count: int) -> None:
    torch.manual_seed(0)
    task = Task(json.loads((run / "run.json").read_bytes())["data"])
    trainer = Trainer(
        max_steps=step_count, precision=select_training_precision("auto"), devices=1, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    task.to(memory_format=torch.channels_last)
    trainer.fit(task, _create_loader(run, step_count * BATCH_SIZE))
    print(json.dumps([[time.time(), _score_validation(task, run)]]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""What all segmentation data modules share: scenes, a sampler and an augmentation, composed."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rotinv.datasets.augmentation import CropAugmentation
from lit_rotinv.datasets.classes import ClassTable
from lit_rotinv.datasets.crops import read_crop, read_warped_crop
from lit_rotinv.datasets.info import IGNORE_INDEX, Batch
from lit_rotinv.datasets.label_sources import Scene
from lit_rotinv.datasets.samplers import CropSampler
from lit_rotinv.datasets.splits import SplitOptions
from lit_rotinv.datasets.transforms import Rotation
from lit_rotinv.errors import InputError, check_range
from lit_rotinv.io.grid import Window
from lit_rotinv.io.raster import ReadOptions
from lit_rotinv.training.data import BaseDataModule

log = logging.getLogger(__name__)
MIN_SCALE = 1e-3
MAX_SCALE = 8
MIN_EPOCH_STEPS = 20
MAX_EPOCH_STEPS = 100
# Resampling blurs a crop, so the others keep the sharpness that prediction will see.
WARPED_FRACTION = 0.75


class SceneDataModule(BaseDataModule):
    """Random crops to train on, and windows of scenes to evaluate on.

    Args:
        ignore: Class names, colors or values that are neither learned nor scored.
        bands: The bands to use, by number from 1 or by name. By default all except alpha.
        nodata: A fill value that the files do not tag as nodata; nan if there is none.
        offset: Added to the values of files without scale or offset tags.
        crop_size: The size of a training crop.
        batch_size: The number of crops in a training step of one process.
        epoch_steps: The number of training steps that count as an epoch. If None, one for each
            crop's area of labels, from 20 to 100, so that few labels are not overfitted.
        rotation: The random rotation of the crops.
        zoom: The largest factor by which a crop is randomly enlarged or shrunk.
        augmentation: An albumentations pipeline: a list such as [HorizontalFlip, {RandomGamma:
            {p: 0.3}}], or a file that albumentations.save wrote. It gets floats in [0, 1].
        val_fraction: The fraction for validation, unless you give that split yourself.
        test_fraction: The same for the test.
        split_seed: The seed of the split, independent of the training seed.
        num_workers: The number of processes that cut crops. A CPU seldom needs any.
    """

    task = "segmentation"
    sampler: CropSampler

    def __init__(
        self,
        ignore: list[str | int] | None = None,
        bands: list[int | str] | None = None,
        nodata: float | None = None,
        offset: float | None = None,
        crop_size: int = 128,
        batch_size: int = 8,
        epoch_steps: int | None = 100,
        rotation: Rotation = "none",
        augmentation: Any = None,
        val_fraction: float = 0.125,
        test_fraction: float = 0.125,
        split_seed: int = 0,
        num_workers: int = 0,
        zoom: float = 1.0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if crop_size < 32 or crop_size % 32:
            raise InputError(f"crop_size must be a positive multiple of 32, got {crop_size}")
        check_range("epoch_steps", epoch_steps, 1)
        check_range("zoom", zoom, 1, MAX_SCALE)
        self.zoom = zoom
        self.rotation = rotation
        self.ignore = ignore or []
        self.read_options = ReadOptions(bands, nodata=nodata, offset=offset)
        self.crop_size = crop_size
        self.epoch_steps = epoch_steps
        self.augmentation = CropAugmentation(rotation != "none", augmentation)
        self.split_options = SplitOptions(val_fraction, test_fraction, split_seed)
        self.training_scenes: Sequence[Scene] = []
        self.evaluation_windows: dict[str, Sequence[tuple[Scene, Window]]] = {}

    def get_run_classes(self) -> ClassTable | None:
        """Return the classes of the run that is tested or resumed, if there is one."""
        info = self.training_info or self.resumed_info
        return ClassTable.from_info(info) if info else None

    def log_classes(self, names: list[str], counts: Sequence[float], total: float) -> None:
        """Log each class's fraction of the training labels, and the unlabelled fraction."""
        fractions = (
            f"{name} {count / sum(counts):.2%}" for name, count in zip(names, counts, strict=True)
        )
        log.info("Classes, with their fractions of the training labels: %s", ", ".join(fractions))
        log.info(
            "%.2f%% of the training pixels are unlabelled or nodata.",
            100 * max(1 - sum(counts) / total, 0),
        )

    def get_steps_per_epoch(self, world_size: int) -> int:
        crop_count = round(sum(self.info.class_counts) / self.crop_size**2)
        return self.epoch_steps or min(max(crop_count, MIN_EPOCH_STEPS), MAX_EPOCH_STEPS)

    def get_training_batch(self, epoch_seed: int, step: int, rank: int, world_size: int) -> Batch:
        info = self.info
        rng = np.random.default_rng([epoch_seed, step, rank])
        size = self.crop_size
        indices = self.sampler.draw_indices(rng, self.batch_size)
        images = np.empty((self.batch_size, size, size, len(info.mean)), np.float32)
        labels = np.full((self.batch_size, size, size), IGNORE_INDEX, np.uint8)
        for slot, index in enumerate(indices):
            scene_index, window = self.sampler.draw_window(rng, index, size)
            scene = self.training_scenes[scene_index]
            is_any_angle = self.rotation == "any_angle"
            if (is_any_angle or self.zoom > 1) and rng.random() < WARPED_FRACTION:
                warp = (rng.uniform(0, 360) * is_any_angle, self.zoom ** rng.uniform(-1, 1))
                pixels, target = read_warped_crop(scene, window, info.mirror_nodata, *warp)
            else:
                pixels, target = read_crop(scene, window, info.mirror_nodata)
            images[slot] = pixels.transpose(1, 2, 0)
            seed = int(rng.integers(2**31))
            images[slot], labels[slot] = self.augmentation(images[slot], target, info, seed)
        return _make_batch(images.transpose(0, 3, 1, 2), labels, indices)

    def get_evaluation_batch(self, split: str, indices: range) -> Batch:
        if not indices:
            return _make_batch(
                np.empty((0, 1, 1, 1), np.float32), np.empty((0, 1, 1), np.uint8), []
            )
        scene, window = self.evaluation_windows[split][indices[0]]
        return _make_batch(scene.image.read(window)[None], scene.labels.read(window)[None], indices)


def _make_batch(images: NDArray[np.float32], labels: NDArray[np.uint8], indices: Any) -> Batch:
    return Batch(
        torch.from_numpy(images), torch.from_numpy(labels), torch.tensor(indices, dtype=torch.long)
    )

"""One class for each pixel."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.transforms import rotate_images
from lit_rotinv.errors import check_range
from lit_rotinv.evaluation.rotations import Predictor
from lit_rotinv.inference.tiler import OVERLAP, Tiler
from lit_rotinv.nn.resample import make_disc_mask
from lit_rotinv.tasks.base import Task

TILE_SIZES = (128, 256, 512, 1024)
MAX_SWEEP_SCENES = 12
MAX_SWEEP_PIXELS = 2_000_000
# The consistency loss rises from 0 over this fraction of the steps; a constant map minimizes it.
CONSISTENCY_RAMP_FRACTION = 1 / 3


def compute_consistency_loss(upright: Tensor, rotated: Tensor, degrees: Tensor) -> Tensor:
    """Return the mean squared distance between two sets of class probabilities, on the disc.

    Args:
        upright: The (N, classes, H, W) probabilities of some images.
        rotated: Those of the same images, rotated counter-clockwise.
        degrees: The (N,) angles.
    """
    with torch.autocast(upright.device.type, enabled=False):
        distances = (rotate_images(upright, degrees, False) - rotated).square().sum(1)
    disc = make_disc_mask(upright.shape[2], upright.shape[3], upright)
    return (distances * disc).mean() / disc.mean()


class Segmentation(Task):
    """Trains any segmenter on crops, and tests it on whole tiled scenes under rotation.

    Args:
        dice: The weight of a Dice loss that is added to the cross-entropy.
        sweep_size: The number of test scenes, a seeded subset, that are scored at all 12 angles.
            By default up to 12, and fewer if they are large. 0 skips that sweep.
        max_tile_size: After training, tiles up to this size are compared on the validation data,
            and the run stores the fastest that loses no accuracy. By default tiles are crops.
        consistency: The weight of a loss on the difference between the predictions on a crop and
            on its copy at a random angle. The copies double the cost of a step.
    """

    task = "segmentation"

    def __init__(
        self,
        dice: float = 0.0,
        sweep_size: int | None = None,
        max_tile_size: int | None = None,
        consistency: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("dice", dice, 0)
        check_range("sweep_size", sweep_size, 0)
        check_range("max_tile_size", max_tile_size, 32)
        check_range("consistency", consistency, 0)
        self.consistency = consistency
        # A tensor, so that the step holds no Python value that changes.
        self.consistency_weight = nn.Buffer(torch.tensor(float(consistency)), persistent=False)
        self.dice = dice
        self.sweep_size = sweep_size
        self.max_tile_size = max_tile_size

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.consistency:
            step_count = CONSISTENCY_RAMP_FRACTION * self.trainer.estimated_stepping_batches
            self.consistency_weight.fill_(self.consistency * min(1, self.global_step / step_count))

    def compute_batch_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if not self.consistency:
            return super().compute_batch_loss(images, labels)
        degrees = 360 * torch.rand(len(images), device=images.device)
        with torch.autocast(images.device.type, enabled=False):
            rotated = rotate_images(images, degrees, False)
            rotated_labels = rotate_images(labels[:, None].float(), degrees, False, "nearest")
        logits = self(torch.cat([images, rotated])).float().contiguous()
        loss = self.compute_loss(logits, torch.cat([labels, rotated_labels[:, 0].long()]))
        probabilities, rotated_probabilities = logits.softmax(1).chunk(2)
        return loss + self.consistency_weight * compute_consistency_loss(
            probabilities, rotated_probabilities, degrees
        )

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        valid_mask = labels != IGNORE_INDEX
        log_probabilities = logits.contiguous().log_softmax(1)
        total = F.nll_loss(
            log_probabilities, labels, self.loss_weights, ignore_index=IGNORE_INDEX, reduction="sum"
        )
        # The mean that torch computes is NaN for a batch without labelled pixels.
        weights = valid_mask
        if self.loss_weights is not None:
            weights = self.loss_weights[labels * valid_mask] * valid_mask
        loss = total / weights.sum().clamp_min(1e-6)
        if self.dice:
            loss = loss + self.dice * self.compute_dice_loss(log_probabilities.exp(), labels)
        return loss

    @cached_property
    def _dice_loss(self) -> Any:
        from segmentation_models_pytorch.losses import DiceLoss  # Slow to import.

        return DiceLoss("multiclass", from_logits=False, ignore_index=IGNORE_INDEX)

    def compute_dice_loss(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        """Return one minus the soft Dice score, averaged over the classes in `labels`."""
        num_classes = probabilities.shape[1]
        classes = torch.arange(num_classes, device=labels.device)
        present_count = (labels.flatten()[:, None] == classes).any(0).sum()
        # smp divides by the number of all classes.
        return self._dice_loss(probabilities, labels) * num_classes / present_count.clamp_min(1)

    def list_tilers(self) -> list[Tiler]:
        """Return the tile layouts that `max_tile_size` allows, slowest first."""
        info = self.model.data
        # A tile much larger than the validation scenes would go unchecked.
        limit = min(self.max_tile_size or 0, 1.5 * info.sample_pixels**0.5)
        sizes = [size for size in TILE_SIZES if info.crop_size < size <= limit]
        return [Tiler(info.crop_size), *(Tiler(size, OVERLAP) for size in sizes)]

    def create_validation_predictor(self) -> Predictor:
        predictor = super().create_validation_predictor()
        return replace(predictor, tiler=self.list_tilers()[-1]) if self.max_tile_size else predictor

    def get_angle_sweep_size(self) -> int:
        if self.sweep_size is not None:
            return self.sweep_size
        return max(1, min(MAX_SWEEP_SCENES, int(MAX_SWEEP_PIXELS / self.model.data.sample_pixels)))

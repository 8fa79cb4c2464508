"""Scores over a whole split, as torchmetrics that sum exactly across processes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_rotinv.datasets.info import Batch, DataInfo
from lit_rotinv.evaluation import scores
from lit_rotinv.evaluation.rotations import (
    IMAGE_ANGLES,
    PERTURBATIONS,
    RIGHT_ANGLES,
    SCENE_ANGLES,
    Predictor,
    RotatedPrediction,
)

DIAGONAL_ANGLE = 45
# A confusion matrix for each scene serves the bootstrap, and is left out above this many counts.
MAX_SCENE_COUNTS = 1_000_000


class AngleConfusion(Metric):
    """For each angle, the confusion matrix and the number of changed predictions.

    With a `sample_count`, it also keeps each sample's upright confusion matrix.
    """

    full_state_update = False
    confusion: Tensor
    changed_counts: Tensor
    valid_counts: Tensor
    sample_confusions: Tensor

    def __init__(self, angles: Sequence[int], num_classes: int, sample_count: int = 0) -> None:
        super().__init__()
        self.angles = list(angles)
        self.num_classes = num_classes
        shapes = {
            "confusion": (len(angles), num_classes, num_classes),
            "changed_counts": (len(angles),),
            "valid_counts": (len(angles),),
            "sample_confusions": (max(sample_count, 1), num_classes, num_classes),
        }
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Iterable[RotatedPrediction], indices: Sequence[int] = ()) -> None:
        """Add `predictions` on one batch, whose samples have `indices`."""
        for prediction in predictions:
            index = self.angles.index(prediction.angle)
            target = torch.where(prediction.valid_mask, prediction.target, -1)
            confusion = scores.compute_confusion(prediction.predicted, target, self.num_classes)
            self.confusion[index] += confusion
            self.changed_counts[index] += prediction.changed_mask.sum()
            self.valid_counts[index] += prediction.valid_mask.sum()
            if prediction.angle == 0 and len(self.sample_confusions) == 1:
                self.sample_confusions[0] += confusion
            elif prediction.angle == 0:
                for sample_index, *pair in zip(indices, prediction.predicted, target, strict=True):
                    self.sample_confusions[sample_index] += scores.compute_confusion(
                        pair[0], pair[1], self.num_classes
                    )

    def compute(self) -> dict[str, Tensor]:
        states = {name: getattr(self, name).to("cpu", copy=True) for name in self.metric_state}
        changed_percent = 100 * states["changed_counts"] / states["valid_counts"].clamp_min(1)
        return states | {"changed_percent": changed_percent}


class Evaluation:
    """One pass over a split.

    Args:
        predictor: The model.
        info: The data.
        split: The split's name, which prefixes the keys of the scores.
        sweep_size: If None, samples are scored only upright. Otherwise all are scored at right
            angles, and the first `sweep_size` at all angles.
    """

    def __init__(
        self, predictor: Predictor, info: DataInfo, split: str, sweep_size: int | None = None
    ) -> None:
        self.predictor = predictor
        self.info = info
        self.split = split
        self.is_upright_only = sweep_size is None
        sample_count = info.sizes[split]
        self.sweep_size = min(sweep_size or 0, sample_count)
        num_classes = len(info.classes)
        keeps_samples = info.is_segmentation and not self.is_upright_only
        keeps_samples = keeps_samples and sample_count * num_classes**2 <= MAX_SCENE_COUNTS
        angles = (0,) if self.is_upright_only else RIGHT_ANGLES
        self.sweep_angles = SCENE_ANGLES if info.is_segmentation else IMAGE_ANGLES
        self.right = AngleConfusion(angles, num_classes, sample_count * keeps_samples)
        self.sweep = AngleConfusion([*self.sweep_angles, DIAGONAL_ANGLE], num_classes)
        self.perturbed = AngleConfusion(range(len(PERTURBATIONS)), num_classes)
        # A process that gets no batch still has to take part in the sum.
        for metric in (self.right, self.sweep, self.perturbed):
            metric.to(predictor.engine.device).update([])

    def update(self, batch: Batch) -> Tensor | None:
        """Score a batch, and return its upright class indices unless it is empty."""
        images, labels, indices = batch
        if not len(indices):
            return None
        predictor = self.predictor
        upright = predictor(images)
        rotated = predictor.predict_rotated(images, labels, upright, self.right.angles)
        self.right.update(rotated, indices.tolist())
        swept = indices < self.sweep_size
        if swept.any():
            subset = (images[swept], labels[swept], upright[swept])
            self.sweep.update(predictor.predict_rotated(*subset, self.sweep.angles))
            self.perturbed.update(predictor.predict_perturbed(images[swept], upright[swept]))
        return upright

    def _compute_scores(self, confusion: Tensor) -> list[float]:
        if self.info.is_segmentation:
            return scores.mean_iou(confusion, self.info.scored_indices).nan_to_num().tolist()
        return scores.accuracy(confusion).nan_to_num().tolist()

    def compute(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the flat scores, and the curves and matrices behind them."""
        info = self.info
        right = self.right.compute()
        confusion = right["confusion"][0]
        summary = scores.summarize_confusion(confusion, info.classes, info.scored_indices)
        details: dict[str, Any] = {"confusion": confusion.tolist()}
        if info.is_segmentation:
            summary["pixel_accuracy"] = summary["accuracy"]
            details["scene_confusions"] = right["sample_confusions"].tolist()
        else:
            summary = {k: v for k, v in summary.items() if not k.startswith(("miou", "iou/"))}
        upright, *rotated_scores = self._compute_scores(right["confusion"])
        flat = {info.score_name: upright}
        if not self.is_upright_only:
            # The mean of equal numbers can differ from them in its last digit.
            is_exact = set(rotated_scores) == {upright}
            rotated = upright if is_exact else sum(rotated_scores) / len(rotated_scores)
            valid_count = max(int(right["valid_counts"][1:].sum()), 1)
            flat |= {
                f"{info.score_name}_right_angles": rotated,
                "drop_percent": scores.compute_drop_percent(upright, rotated),
                "changed_percent": 100 * int(right["changed_counts"].sum()) / valid_count,
                "size": info.sizes[self.split],
            }
        if self.sweep_size:
            flat |= self._compute_sweep(details)
        return {f"{self.split}/{key}": value for key, value in (flat | summary).items()}, details

    def _compute_sweep(self, details: dict[str, Any]) -> dict[str, float]:
        sweep = self.sweep.compute()
        curve = self._compute_scores(sweep["confusion"][:-1])
        *changed, changed_diagonal = sweep["changed_percent"].tolist()
        details |= {"angles": list(self.sweep_angles), "scores": curve, "changed_percent": changed}
        perturbed = zip(PERTURBATIONS, self.perturbed.compute()["changed_percent"], strict=True)
        return {
            f"{self.info.score_name}_any_angle": sum(curve) / len(curve),
            f"{self.info.score_name}_any_angle_upright": curve[0],
            "any_angle_size": self.sweep_size,
            f"changed_percent_{DIAGONAL_ANGLE}": changed_diagonal,
            **{f"changed_percent_{name}": float(percent) for name, percent in perturbed},
        }

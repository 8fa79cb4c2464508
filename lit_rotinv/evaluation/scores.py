"""Scores from confusion matrices, whose rows are the target and columns the prediction."""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_confusion(predicted: Tensor, target: Tensor, num_classes: int) -> Tensor:
    """Return the (num_classes, num_classes) counts. Targets of -1 are skipped."""
    # The one in torchmetrics takes 10 s and 4 GB for a large scene under deterministic algorithms.
    pairs = ((target + 1) * num_classes + predicted).flatten()
    counts = pairs.bincount(minlength=(num_classes + 1) * num_classes)
    return counts[num_classes:].view(num_classes, num_classes)


def accuracy(confusion: Tensor) -> Tensor:
    return confusion.diagonal(0, -2, -1).sum(-1).double() / confusion.sum((-2, -1))


def kappa(confusion: Tensor) -> Tensor:
    """Cohen's kappa of one matrix."""
    joint = confusion.double() / confusion.sum()
    chance = joint.sum(0) @ joint.sum(1)
    return (joint.trace() - chance) / (1 - chance)


def iou(confusion: Tensor) -> Tensor:
    """Dhar, equation 3. NaN for a class that is neither present nor predicted."""
    intersection = confusion.diagonal(0, -2, -1).double()
    return intersection / (confusion.sum(-1) + confusion.sum(-2) - intersection)


def mean_iou(confusion: Tensor, scored_indices: list[int]) -> Tensor:
    """Dhar, equation 4, over the scored classes that are present or predicted."""
    return iou(confusion)[..., scored_indices].nanmean(-1)


def compute_drop_percent(upright: float, rotated: float) -> float:
    """Return the thesis's drop, relative to the upright score."""
    return 100 * (upright - rotated) / upright if upright else 0.0


def summarize_confusion(
    confusion: Tensor, classes: Sequence[str], scored_indices: list[int]
) -> dict[str, float]:
    """Return the flat measures that `fit`, `test` and `assess` report.

    A class that is neither present nor predicted has no entry, and is not in the means. Any
    other undefined ratio is 0.
    """
    overlap = iou(confusion)
    is_present = ~overlap.isnan()
    correct = confusion.diagonal().double()
    by_class = {
        "iou": overlap,
        "precision": correct / confusion.sum(0).clamp_min(1),
        "recall": correct / confusion.sum(1).clamp_min(1),
        "f1": 2 * overlap / (1 + overlap),
    }
    summary = {
        "accuracy": accuracy(confusion),
        "kappa": kappa(confusion),
        "miou": mean_iou(confusion, scored_indices),
        "macro_f1": by_class["f1"][is_present].mean(),
        "macro_precision": by_class["precision"][is_present].mean(),
    }
    for measure, values in by_class.items():
        summary |= {
            f"{measure}/{name}": values[i] for i, name in enumerate(classes) if is_present[i]
        }
    return {key: float(value.nan_to_num()) for key, value in summary.items()}


def bootstrap_paired_difference(
    first: Tensor, second: Tensor, scored_indices: list[int], draw_count: int = 2000
) -> tuple[float, float, float]:
    """Return the difference in mean IoU over seeds, and its 95% interval over resampled scenes.

    `first` and `second` have shape (seeds, scenes, classes, classes), with the same scenes.
    """
    scene_count = first.shape[1]
    shape = (draw_count, scene_count)
    draws = torch.randint(scene_count, shape, generator=torch.Generator().manual_seed(0))
    weights = torch.zeros(shape).scatter_add(1, draws, torch.ones(shape))
    weights = torch.cat([torch.ones(1, scene_count), weights]).double()
    first_scores, second_scores = (
        mean_iou(torch.einsum("ds,rsij->drij", weights, runs.double()), scored_indices).mean(1)
        for runs in (first, second)
    )
    differences = first_scores - second_scores
    low, high = differences[1:].nanquantile(weights.new_tensor([0.025, 0.975])).tolist()
    return float(differences[0]), low, high

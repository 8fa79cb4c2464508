"""One class for each image."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lit_rotinv.errors import check_range
from lit_rotinv.tasks.base import Task


class Classification(Task):
    """Trains any classifier with cross-entropy, and tests it under rotation.

    Args:
        label_smoothing: The fraction of each target that is distributed over all classes.
        sweep_size: The number of test images, a seeded subset, that are scored at all 36 angles.
            0 skips that sweep.
    """

    task = "classification"

    def __init__(self, label_smoothing: float = 0.1, sweep_size: int = 500, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("label_smoothing", label_smoothing, 0, 0.99)
        check_range("sweep_size", sweep_size, 0)
        self.label_smoothing = label_smoothing
        self.sweep_size = sweep_size

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(
            logits, labels, self.loss_weights, label_smoothing=self.label_smoothing
        )

    def get_angle_sweep_size(self) -> int:
        return self.sweep_size

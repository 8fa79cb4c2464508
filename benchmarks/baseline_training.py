"""A bare training loop: no Lightning, loading, logging, schedule or checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.timing import DEVICE, measure_seconds
from lit_rotinv.datasets.info import Batch
from lit_rotinv.tasks.base import Task

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class BaselineModule(nn.Module):
    """Maps a batch to its loss, with the model and the loss function of `task`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model = task.model
        self.compute_loss = task.compute_batch_loss

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_loss(batch.images, batch.labels.long())


def measure_bare_loop(task: Task, batches: Sequence[Batch], warm_up_count: int) -> float:
    """Return the seconds for `batches[warm_up_count:]`, with the optimizer and precision of a fit.

    Args:
        task: A task that has been fitted, so that its trainer holds the optimizer.
        batches: The batches of that fit, on the device.
        warm_up_count: The number of initial steps that are not timed.
    """
    module = BaselineModule(task.to(DEVICE).train())
    optimizer = task.trainer.optimizers[0]
    for group in optimizer.param_groups:
        # The schedule has ended at 0.
        group["lr"] = group.get("initial_lr", group["lr"])
    dtype = AUTOCAST_DTYPES.get(task.trainer.precision)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)

    def run_steps(selected: Sequence[Batch]) -> None:
        for batch in selected:
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
                loss = module(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    run_steps(batches[:warm_up_count])
    return measure_seconds(lambda: run_steps(batches[warm_up_count:]))

"""Reusing a network's outputs. Averaging gives it the same four inputs at each right angle."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from lit_rotinv.io.digests import compute_digest

MAX_CACHE_BYTES = 64 << 20
# An entry's key and tensor object, which outweigh the logits of a classifier.
ENTRY_OVERHEAD_BYTES = 1024


class OutputCache:
    """Calls `function` only on the images of a CPU batch that it has not seen, byte for byte.

    Args:
        function: Maps a batch to a batch, each image independently of the others.
        max_bytes: Above this size, the oldest outputs are evicted.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], max_bytes: int = MAX_CACHE_BYTES
    ) -> None:
        self.function = function
        self.free_bytes = max_bytes
        self.outputs: dict[str, Tensor] = {}
        self.lock = threading.Lock()

    def __call__(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
        keys = [compute_digest(str(image.shape), image.data) for image in pixels]
        found = {i: x for i, key in enumerate(keys) if (x := self.outputs.get(key)) is not None}
        if missing := [index for index in range(len(keys)) if index not in found]:
            outputs = self.function(images[missing] if found else images)
            for index, output in zip(missing, outputs, strict=True):
                found[index] = output
                self._store(keys[index], output.clone())
        return torch.stack([found[index] for index in range(len(keys))])

    def _store(self, key: str, output: Tensor) -> None:
        with self.lock:
            if self.outputs.setdefault(key, output) is output:
                self.free_bytes -= output.nbytes + ENTRY_OVERHEAD_BYTES
            while self.free_bytes < 0:
                evicted = self.outputs.pop(next(iter(self.outputs)))
                self.free_bytes += evicted.nbytes + ENTRY_OVERHEAD_BYTES

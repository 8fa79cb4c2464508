"""Classification data as tensors in memory; a batch is one indexing operation."""

from abc import abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lit_rotinv.datasets.info import (
    Batch,
    DataInfo,
    compute_band_statistics,
    compute_band_sums,
    merge_band_sums,
)
from lit_rotinv.datasets.transforms import Rotation, augment_images
from lit_rotinv.errors import InputError
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.training.data import BaseDataModule

# Batches of this many pixels keep a CPU's feature maps in its cache.
EVALUATION_PIXELS = 50_000


class Labelled(NamedTuple):
    """Images (N, bands, size, size) and their class indices."""

    images: Tensor
    labels: Tensor

    def take(self, indices: Tensor | slice) -> Self:
        return type(self)(self.images[indices], self.labels[indices])


class Source(NamedTuple):
    """The result of `InMemoryImages.read`. `extra` holds further fields of `DataInfo`."""

    name: str
    classes: list[str]
    splits: dict[str, Labelled]
    extra: dict[str, Any]


class InMemoryImages(BaseDataModule):
    """The base of classification data sets, which implement `read`.

    Args:
        train_size: Train on this many images, divided among the classes as evenly as possible.
            A larger subset contains the smaller ones.
        batch_size: The number of images in a training step of one process.
        rotation: The random rotation of the training images.
        distortion: The strength of random stretching, shifting and warping; 1 suits digits.
        split_seed: The seed of the splits and the subset, independent of the training seed.
        shift: The strength of the shifting, if not that of `distortion`. 0 suits centered objects.
    """

    task = "classification"
    # Whether `split_seed` moves images between training and test, without `split_items`.
    has_seeded_test_set = False

    def __init__(
        self,
        train_size: int | None = None,
        batch_size: int = 32,
        rotation: Rotation = "none",
        distortion: float = 0.0,
        split_seed: int = 0,
        shift: float | None = None,
    ) -> None:
        super().__init__(batch_size)
        self.train_size = train_size
        self.split_seed = split_seed
        self.rotation = rotation
        self.distortion = distortion
        self.shift = distortion if shift is None else shift
        self.splits: dict[str, Labelled] = {}

    @abstractmethod
    def read(self) -> Source:
        """Read the files and split them."""

    def load(self) -> DataInfo:
        name, classes, self.splits, extra = self.read()
        if self.has_seeded_test_set:
            self._check_split_seed(name)
        test = self.splits["test"]
        # The angle sweep uses the first test images, so they must be a random subset.
        self.splits["test"] = test.take(get_permutation(len(test.labels), self.split_seed))
        if self.train_size is not None and not self.training_info:
            train = self.splits["train"]
            if not len(classes) <= self.train_size <= len(train.labels):
                raise InputError(
                    f"train_size must be in [{len(classes)}, {len(train.labels)}], the numbers of "
                    f"classes and of training images in {name}, got {self.train_size}"
                )
            order = get_balanced_order(train.labels, self.split_seed)
            self.splits["train"] = train.take(order[: self.train_size])
        tensors = [tensor for part in self.splits.values() for tensor in part if tensor.numel()]
        fields: dict[str, Any] = {
            "name": name,
            "sizes": {split: len(part.labels) for split, part in self.splits.items()},
            "fingerprint": compute_digest(
                *classes, *(t.contiguous().numpy().data for t in tensors)
            ),
        }
        if self.training_info:
            return self.describe_test_data(classes, **fields)
        images, labels = self.splits["train"]
        chunks = images.split(max(1, 2**20 // images[0].numel()))
        sums = merge_band_sums(compute_band_sums(chunk.transpose(0, 1)) for chunk in chunks)
        return DataInfo(
            task=self.task,
            classes=classes,
            class_counts=labels.bincount(minlength=len(classes)).tolist(),
            image_size=images.shape[-1],
            **fields | compute_band_statistics(sums) | extra,
        )

    def _check_split_seed(self, name: str) -> None:
        prefix = f"{name} with split_seed "
        token = f"{prefix}{self.split_seed}"
        for other in self.lineage.get_digests("train") - {token}:
            if other.startswith(prefix):
                raise InputError(
                    f"the run has trained on {other}, which includes test images of {token}"
                )
        self.lineage = self.lineage.extend("train", [token], [])

    def get_steps_per_epoch(self, world_size: int) -> int:
        sample_count = self.info.sizes["train"]
        if sample_count < 2 * world_size:
            raise InputError(
                f"{world_size} processes need {2 * world_size} training images, got {sample_count}"
            )
        return max(1, sample_count // (self.batch_size * world_size))

    def get_training_batch(self, epoch_seed: int, step: int, rank: int, world_size: int) -> Batch:
        # The few images that do not fill a batch are used in other epochs.
        order = get_permutation(self.info.sizes["train"], epoch_seed)
        size = self.batch_size * world_size
        indices = order[step * size : (step + 1) * size][rank::world_size]
        return Batch(*self.splits["train"].take(indices), indices)

    def get_evaluation_batch(self, split: str, indices: range) -> Batch:
        index_tensor = torch.tensor(indices, dtype=torch.long)
        images, labels = self.splits[split].take(index_tensor)
        return Batch(images.float(), labels, index_tensor)

    def get_evaluation_batch_size(self) -> int:
        pixel_count = EVALUATION_PIXELS * (16 if torch.cuda.is_available() else 1)
        return max(16, pixel_count // self.splits["test"].images.shape[-1] ** 2)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if self.trainer is None or not self.trainer.training:
            return batch
        with torch.autocast(batch.images.device.type, enabled=False):
            images = augment_images(
                batch.images.float(),
                self.rotation,
                self.distortion,
                self.shift,
                self.info.black_background,
            )
        return batch._replace(images=images)


@lru_cache(maxsize=2)
def get_permutation(count: int, seed: int) -> Tensor:
    """Return a seeded permutation of `range(count)`."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def get_balanced_order(labels: Tensor, seed: int) -> Tensor:
    """Return a seeded order that interleaves the classes, so that every prefix is balanced."""
    shuffled = get_permutation(len(labels), seed)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.arange(len(labels)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    return by_class[ranks.argsort(stable=True)]


def hold_out(pool: Labelled, count: int, seed: int) -> tuple[Labelled, Labelled]:
    """Return `pool` without a balanced draw of `count` images, and that draw."""
    if not 0 < count < len(pool.labels):
        raise InputError(f"val_size must be in [1, {len(pool.labels) - 1}], got {count}")
    order = get_balanced_order(pool.labels, seed)
    return pool.take(order[count:]), pool.take(order[:count])

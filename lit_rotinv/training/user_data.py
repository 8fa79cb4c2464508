"""The user's own datasets or LightningDataModule, as a data module that describes itself."""

import logging
import math
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate, random_split

from lit_rotinv.datasets.info import (
    IGNORE_INDEX,
    Batch,
    DataInfo,
    compute_band_statistics,
    compute_band_sums,
    merge_band_sums,
)
from lit_rotinv.datasets.splits import SPLITS
from lit_rotinv.errors import InputError, check_range
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.training.data import DescribedDataModule

log = logging.getLogger(__name__)
# Statistics and the fingerprint come from at most this many values of each split.
MAX_SCANNED_VALUES = 20_000_000
HELD_OUT_FRACTION = 0.1

UserSource = Mapping[str, Dataset[Any]] | LightningDataModule


def convert_sample(sample: Any) -> dict[str, Tensor]:
    """Return `{"image": (C, H, W), "label": ...}` for one item of a user's dataset."""
    image, label = _unpack(sample)
    if not isinstance(image, Tensor | np.ndarray):
        # A Pillow image, which has its bands last.
        image = np.atleast_3d(np.array(image)).transpose(2, 0, 1)
    label = label if isinstance(label, Tensor) else torch.from_numpy(np.array(label))
    image = torch.as_tensor(image)
    return {"image": image[None] if image.ndim == 2 else image, "label": label}


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and "image" in item and item.keys() & {"mask", "label"}:
        return item["image"], item["mask" if "mask" in item else "label"]
    if isinstance(item, list | tuple) and len(item) == 2:
        return item[0], item[1]
    raise InputError(
        "a sample must be (image, label) or a dict with 'image' and 'mask' or 'label', got "
        f"{list(item) if isinstance(item, Mapping) else type(item).__name__}"
    )


def _collate_samples(samples: list[Any]) -> Any:
    converted = list(map(convert_sample, samples))
    if len(shapes := {tuple(sample["image"].shape) for sample in converted}) > 1:
        raise InputError(f"the images of a batch must have one shape, got {sorted(shapes)[:3]}")
    return default_collate(converted)


class UserData(DescribedDataModule):
    """Wraps datasets or a data module. Use `wrap`, or pass them to `lit_rotinv.fit`.

    Args:
        batch_size: The batch size for datasets. A data module keeps its own.
        num_workers: The number of loader processes for datasets.
        class_names: By default the dataset's `classes`, or else the labels' numbers.
        ignore_index: A label that is neither trained on nor scored, besides 255 and negative ones.
    """

    def __init__(
        self,
        batch_size: int = 32,
        num_workers: int = 0,
        class_names: list[str] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__()
        check_range("batch_size", batch_size, 2)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.class_names = class_names
        self.ignore_index = ignore_index
        self.source: UserSource = {}
        self.normalize = True
        # The number of logits of a user's network, which may exceed the labels that were scanned.
        self.count_logits: Any = None

    @classmethod
    def wrap(cls, source: UserSource, **options: Any) -> Self:
        """Return a data module for a mapping of splits to datasets, or for a data module."""
        data = cls(**options)
        data.source = source
        return data

    def _prepare(self) -> None:
        source = self.source
        if isinstance(source, LightningDataModule):
            # Hooks such as torchgeo's ask their trainer whether to augment.
            source.trainer = Trainer(accelerator="cpu", barebones=True)
            source.prepare_data()
            for stage in ("fit", "test"):
                source.setup(stage)
            return
        if unknown := sorted(source.keys() - set(SPLITS)):
            raise InputError(f"the keys of the datasets must be train, val and test, got {unknown}")
        if "train" not in source:
            raise InputError(f"the datasets need the key train, got {list(source)}")
        if len({id(dataset) for dataset in source.values()}) < len(source):
            raise InputError("one dataset serves as two splits; leave one out to have it drawn")
        datasets = dict(source)
        for split in (split for split in ("test", "val") if split not in source):
            log.info(
                "Holding out %.0f%% of the training set as %s.", 100 * HELD_OUT_FRACTION, split
            )
            total = len(datasets["train"])  # type: ignore[arg-type]
            count = math.ceil(HELD_OUT_FRACTION * total)
            generator = torch.Generator().manual_seed(0)
            datasets["train"], datasets[split] = random_split(
                datasets["train"], [total - count, count], generator
            )
        self.datasets = datasets

    def _get_loader(self, split: str) -> Any:
        if isinstance(self.source, LightningDataModule):
            hook = f"{split}_dataloader"
            if getattr(type(self.source), hook) is getattr(
                LightningDataModule, hook
            ) and hook not in vars(self.source):
                raise InputError(f"{type(self.source).__name__} has no {hook}")
            return getattr(self.source, hook)()
        dataset: Any = self.datasets[split]
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise InputError(f"the {split} data must have a length > 0")
        is_training = split == "train"
        return DataLoader(
            dataset, self.batch_size, is_training, num_workers=self.num_workers,
            collate_fn=_collate_samples, drop_last=is_training and len(dataset) > self.batch_size,
        )  # fmt: skip

    def convert_batch(self, batch: Any, is_training: bool) -> tuple[Tensor, Tensor]:
        """Return the images and the int64 labels of a batch, after the data module's own hooks."""
        source = self.source
        if isinstance(source, LightningDataModule):
            assert source.trainer is not None
            source.trainer.training = is_training
            source.trainer.validating = not is_training
            batch = source.on_before_batch_transfer(batch, 0)
            batch = source.transfer_batch_to_device(batch, torch.device("cpu"), 0)
            batch = source.on_after_batch_transfer(batch, 0)
        images, labels = map(torch.as_tensor, _unpack(batch))
        labels = labels.squeeze(1) if labels.ndim in (2, 4) else labels
        if images.ndim != 4 or labels.shape not in (images.shape[:1], images[:, 0].shape):
            raise InputError(
                "a batch must have images (N, C, H, W) with labels (N,) or (N, H, W), got "
                f"{tuple(images.shape)} and {tuple(labels.shape)}"
            )
        if labels.is_floating_point() and (labels != labels.round()).any():
            raise InputError("labels must be class indices, got fractions; do not rescale masks")
        labels = labels.long()
        if labels.ndim == 3:
            labels = labels.masked_fill((labels < 0) | (labels == self.ignore_index), IGNORE_INDEX)
        return images, labels

    def _scan(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        # Seeded on its own, so that the fingerprint does not depend on the run's seed.
        torch.manual_seed(0)
        value_count = 0
        for batch in self.loaders[split]:
            images, labels = self.convert_batch(batch, is_training=False)
            yield images, labels
            if (value_count := value_count + images.numel()) > MAX_SCANNED_VALUES:
                return

    def _compute_content_digests(self, split: str) -> list[str]:
        """Return the digests of the images and of the labels, if a second scan repeats them.

        Transforms that draw from other generators than torch's would make a run unresumable.
        """
        first, second = (
            [
                compute_digest(*(tensor.float().numpy().tobytes() for tensor in tensors))
                for tensors in zip(*self._scan(split), strict=True)
            ]
            for _ in range(2)
        )
        return [digest for digest in first if digest in second]

    def _count_samples(self, split: str) -> int:
        loader = self.loaders[split]
        if (
            getattr(loader, "batch_size", None)
            and isinstance(loader.sampler, Sized)
            and not loader.drop_last
        ):
            return len(loader.sampler)
        if split == "train":
            dataset = getattr(loader, "dataset", None)
            return (
                len(dataset)
                if getattr(loader, "batch_size", None) and isinstance(dataset, Sized)
                else len(loader)
            )
        return sum(len(self.convert_batch(batch, is_training=False)[0]) for batch in loader)

    def load(self) -> DataInfo:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self._prepare()
            self.loaders = {split: self._get_loader(split) for split in SPLITS}
            for split, loader in self.loaders.items():
                if not isinstance(loader, Sized) or not len(loader):
                    raise InputError(f"the {split} data must have a length > 0")
            batches = list(self._scan("train"))
            sizes = {split: self._count_samples(split) for split in SPLITS}
            digests = [x for split in SPLITS for x in self._compute_content_digests(split)]
        images, labels = batches[0]
        is_segmentation = labels.ndim == 3
        all_labels = torch.cat([labels.flatten() for _, labels in batches])
        all_labels = all_labels[all_labels != IGNORE_INDEX] if is_segmentation else all_labels
        check_range("labels", int(all_labels.min()), 0)
        dataset = (
            self.source["train"]
            if isinstance(self.source, Mapping)
            else self.loaders["train"].dataset
        )
        while hasattr(dataset, "dataset") and not hasattr(dataset, "classes"):
            dataset = dataset.dataset
        name = type(dataset if isinstance(self.source, Mapping) else self.source).__name__
        classes = self._get_classes(dataset, int(all_labels.max()) + 1, images[:2].float())
        fingerprint = compute_digest(name, *classes, repr((sizes, images.shape[1:])), *digests)
        if self.training_info:
            return self.describe_test_data(classes, name=name, sizes=sizes, fingerprint=fingerprint)
        sums = merge_band_sums(compute_band_sums(images.transpose(0, 1)) for images, _ in batches)
        height, width = images.shape[2:]
        return DataInfo(
            name,
            "segmentation" if is_segmentation else "classification",
            classes,
            all_labels.bincount(minlength=len(classes)).tolist(),
            **compute_band_statistics(sums),
            sizes=sizes,
            fingerprint=fingerprint,
            dtype=str(images.dtype).removeprefix("torch."),
            image_size=None if is_segmentation else max(height, width),
            crop_size=32 * math.ceil(max(height, width) / 32),
            scene_pixels=height * width,
            normalize=self.normalize,
        )

    def _get_classes(self, dataset: Any, label_count: int, images: Tensor) -> list[str]:
        if self.training_info:
            return self.training_info.classes
        count = self.count_logits(images) if self.count_logits else None
        names = list(map(str, self.class_names or getattr(dataset, "classes", None) or []))
        if not self.class_names and len(set(names)) != (count or max(len(names), label_count)):
            names = list(map(str, range(count or max(label_count, 2))))
        if label_count > len(names):
            raise InputError(
                f"the labels go up to {label_count - 1}, but there are {len(names)} classes"
            )
        return names

    def get_steps_per_epoch(self, world_size: int) -> int:
        _ = self.info
        return max(1, len(self.loaders["train"]) // world_size)

    def train_dataloader(self) -> Any:
        return _Batches(self, "train")

    def val_dataloader(self) -> Any:
        return _Batches(self, "val")

    def test_dataloader(self) -> Any:
        return _Batches(self, "test")


class _Batches:
    """A user's loader as `Batch`es. Each process takes every `world_size`-th batch."""

    def __init__(self, data: UserData, split: str) -> None:
        self.data = data
        self.split = split
        self.info = data.info
        self.rank, self.world_size = data.get_rank_and_world_size()
        self.seed = torch.initial_seed()

    def __len__(self) -> int:
        if self.split == "train":
            return self.data.get_steps_per_epoch(self.world_size)
        return math.ceil(len(self.data.loaders[self.split]) / self.world_size)

    def __iter__(self) -> Iterator[Batch]:
        data = self.data
        is_training = self.split == "train"
        # All processes must shuffle alike, and evaluation must see the same samples each time.
        epoch = data.trainer.current_epoch if is_training and data.trainer else 0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(hash((self.seed * is_training, epoch)))
            iterator = iter(data.loaders[self.split])
            first = list(islice(iterator, 1))
        # The angle sweep takes the lowest indices, so they must be a random subset.
        order = torch.randperm(
            self.info.sizes[self.split], generator=torch.Generator().manual_seed(0)
        )
        start = 0
        count = 0
        for index, raw in enumerate(item for part in (first, iterator) for item in part):
            images, labels = data.convert_batch(raw, is_training)
            indices = order[start : (start := start + len(images))]
            if index % self.world_size == self.rank and count < len(self):
                largest = int(
                    labels.masked_fill((labels == IGNORE_INDEX) & (labels.ndim == 3), 0).max()
                )
                if largest >= len(self.info.classes):
                    raise InputError(
                        f"the {self.split} data have the label {largest}, but there are "
                        f"{len(self.info.classes)} classes; set data.class_names"
                    )
                count += 1
                yield Batch(images.float(), labels, indices)
        for _ in range(count, 0 if is_training else len(self)):
            yield Batch(torch.empty(0), torch.empty(0), order[:0])

"""The base of all data modules: batches that are seeded, and divided exactly among processes."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Sampler

from lit_rotinv.datasets.info import Batch, DataInfo
from lit_rotinv.datasets.leaks import Item
from lit_rotinv.datasets.lineage import SEEN_SPLITS, Lineage
from lit_rotinv.datasets.splits import (
    Split,
    SplitIndices,
    SplitOptions,
    restore_split,
    select_unseen_items,
    split_items,
)
from lit_rotinv.errors import InputError, check_range
from lit_rotinv.io.atomic import write_json
from lit_rotinv.io.raster import ReadOptions


class DescribedDataModule(LightningDataModule, ABC):
    """Data that `fit` can train on. Reading `info` loads and checks them.

    Attributes:
        lineage: What ancestors have used; after `info`, also what this run uses.
        split: The files of each split, if the data are files.
        training_info: If set, the data are prepared to test the run that it describes.
        resumed_info: If set, the data keep the preprocessing of that run of an earlier format.
        stored_split: The `split` of either run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lineage = Lineage()
        self.split: Split = {}
        self.training_info: DataInfo | None = None
        self.resumed_info: DataInfo | None = None
        self.stored_split: Split = {}
        self.may_download = True

    @cached_property
    def info(self) -> DataInfo:
        return self.load()

    @abstractmethod
    def load(self) -> DataInfo:
        """Read, check and split the data."""

    @abstractmethod
    def get_steps_per_epoch(self, world_size: int) -> int:
        """Return the number of training batches that each process takes in an epoch."""

    def configure_for_evaluation(self, info: DataInfo, split: Split, lineage: Lineage) -> None:
        """Use a trained run's classes and preprocessing, and leave out what it has seen."""
        self.training_info = info
        self.stored_split = split
        self.lineage = lineage

    def configure_for_resume(self, info: DataInfo, split: Split) -> None:
        """Keep the classes, preprocessing and split of a run of an earlier format."""
        self.resumed_info = info
        self.stored_split = split

    def get_read_options(self, options: ReadOptions) -> ReadOptions:
        """Return `options`, with the treatment of scale tags of the run that is resumed."""
        info = self.resumed_info
        return replace(options, apply_scale_tags=info.apply_scale_tags) if info else options

    def describe_test_data(self, classes: list[str], **fields: Any) -> DataInfo:
        """Return `training_info` with the `fields` of these data, which must have its classes."""
        assert self.training_info is not None
        if classes != self.training_info.classes:
            raise InputError(
                f"{fields['name']}: has other classes than the run: {', '.join(classes)}"
            )
        return replace(self.training_info, **fields)

    def split_items(self, items: list[Item], options: SplitOptions) -> SplitIndices:
        """Split files, and record the result in `split` and `lineage`."""
        if self.training_info:
            splits = select_unseen_items(items, self.stored_split, self.lineage, options)
        else:
            restored = restore_split(items, self.stored_split) if self.resumed_info else None
            splits = restored or split_items(items, options, self.lineage)
            for split in SEEN_SPLITS:
                members = [items[index] for index in splits[split]]
                footprints = [item.footprint for item in members if item.footprint]
                digests = (item.identity.orbit for item in members)
                self.lineage = self.lineage.extend(split, digests, footprints)
        self.split = {
            split: {items[i].name: items[i].identity.content for i in indices}
            for split, indices in splits.items()
        }
        return splits

    def write_split(self, directory: Path) -> None:
        """Record the split in a run directory."""
        if self.split:
            write_json(directory / "split.json", self.split)

    def get_rank_and_world_size(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)


class BaseDataModule(DescribedDataModule):
    """A data module whose batches are functions of their arguments alone, so resuming is exact."""

    task: ClassVar[str]

    def __init__(self, batch_size: int, num_workers: int = 0) -> None:
        super().__init__()
        # Batch norm needs two samples.
        check_range("batch_size", batch_size, 2)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.first_epoch = 0

    def __getstate__(self) -> dict[str, Any]:
        # A loader's worker needs the data, but not the trainer and its model.
        return self.__dict__ | {"trainer": None}

    @abstractmethod
    def get_training_batch(self, epoch_seed: int, step: int, rank: int, world_size: int) -> Batch:
        """Return the batch of one step of one process."""

    @abstractmethod
    def get_evaluation_batch(self, split: str, indices: range) -> Batch:
        """Return the samples at `indices`, which may be empty. Splits are in a seeded order."""

    def get_evaluation_batch_size(self) -> int:
        return 1

    def state_dict(self) -> dict[str, Any]:
        # Lightning starts the loader before it restores its own epoch count.
        epochs: Any = self.trainer.fit_loop.epoch_progress.current if self.trainer else None
        return {"first_epoch": epochs.processed if epochs else 0}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first_epoch = state_dict["first_epoch"]

    def train_dataloader(self) -> DataLoader[Batch]:
        _ = self.info
        rank, world_size = self.get_rank_and_world_size()
        step_count = self.get_steps_per_epoch(world_size)
        sampler = _StepSampler(torch.initial_seed(), self.first_epoch, step_count, rank, world_size)
        return self._create_loader(self.get_training_batch, sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._create_evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._create_evaluation_loader("test")

    def _create_evaluation_loader(self, split: str) -> DataLoader[Batch]:
        # Lightning's sampler would repeat samples to even out the processes; empty batches do here.
        rank, world_size = self.get_rank_and_world_size()
        indices = range(self.info.sizes[split])
        size = self.get_evaluation_batch_size()
        batch_count = math.ceil(len(indices) / (size * world_size)) * world_size
        keys = [
            (split, indices[i * size : (i + 1) * size])
            for i in range(rank, batch_count, world_size)
        ]
        return self._create_loader(self.get_evaluation_batch, keys)

    def _create_loader(self, get_batch: Callable[..., Batch], keys: Any) -> DataLoader[Batch]:
        # Workers that are not forked import every library again, in each epoch.
        start_method = "fork" if self.num_workers and sys.platform == "linux" else None
        # With its own generator, the loader does not advance the global one.
        return DataLoader(
            _BatchDataset(get_batch), None, sampler=keys, num_workers=self.num_workers,
            multiprocessing_context=start_method, generator=torch.Generator(),
        )  # fmt: skip


class _BatchDataset(Dataset[Batch]):
    def __init__(self, get_batch: Callable[..., Batch]) -> None:
        self.get_batch = get_batch

    def __getitem__(self, key: Any) -> Batch:
        return self.get_batch(*key)


class _StepSampler(Sampler[tuple[int, int, int, int]]):
    def __init__(self, seed: int, epoch: int, step_count: int, rank: int, world_size: int) -> None:
        self.seed = seed
        self.epoch = epoch
        self.step_count = step_count
        self.rank = rank
        self.world_size = world_size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.step_count

    def __iter__(self) -> Iterator[tuple[int, int, int, int]]:
        epoch_seed = (self.seed * 1_000_003 + self.epoch) % 2**63
        return ((epoch_seed, step, self.rank, self.world_size) for step in range(self.step_count))

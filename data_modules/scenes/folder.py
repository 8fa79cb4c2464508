"""The user's own scenes: pairs of images and masks in a directory."""

import logging
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import torch

from data_modules.scenes.base import MAX_SCALE, MIN_SCALE, SceneDataModule
from lit_rotinv.datasets.cache import (
    CACHE_DIRECTORY,
    CachedPair,
    MaskOptions,
    MaskOrientation,
    load_cached_pair,
)
from lit_rotinv.datasets.class_files import read_class_table
from lit_rotinv.datasets.classes import ClassTable
from lit_rotinv.datasets.formats import describe_sources, open_sources
from lit_rotinv.datasets.image_sources import FileSource
from lit_rotinv.datasets.info import DataInfo, compute_band_statistics, merge_band_sums
from lit_rotinv.datasets.leaks import FOOTPRINT_MARGIN, Item
from lit_rotinv.datasets.mask_values import count_classes, resolve_classes
from lit_rotinv.datasets.pairs import Pair, find_pairs, read_split_lists, select_groups
from lit_rotinv.datasets.resolution import compute_network_size
from lit_rotinv.datasets.samplers import UniformSampler
from lit_rotinv.datasets.splits import SplitIndices, find_directory_splits
from lit_rotinv.errors import InputError, check_range
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.io.fill_values import check_zero_border
from lit_rotinv.io.grid import scale_size
from lit_rotinv.io.parallel import read_all
from lit_rotinv.io.raster import Raster

log = logging.getLogger(__name__)


class MaskFolder(SceneDataModule):
    """Pairs of an image and a mask, which are split as whole files.

    Args:
        root: The directory. A mask's path is its image's, but for a word such as masks or label.
        classes: A CSV, YAML or text table of class names with their colors or mask values.
            Without one, each color or value in the masks is a class.
        images: With `masks`, a pattern for the images below `root`, as in top/*_RGB.tif.
        masks: The pattern for the masks. What its wildcards match pairs it with an image.
        mask_threshold: Mask values from this one up become 255, and lower ones 0.
        mask_orientation: For an image with an EXIF rotation, whether its mask was drawn on the
            `upright` image or on the `stored` pixels. Needed only if the sizes cannot tell.
        scale: Resize scenes by this factor, in training and in prediction.
        max_side: Lower `scale`, if needed, until the largest scene is this many pixels a side.
        group_by: What must stay in one split: `file`, `folder`, or a regular expression that finds
            the scene's name in the image's path. By default directories, if there are several.
        check_leaks: If False, overlapping footprints and re-encoded copies may cross splits.
        train_list: A text file that names the training scenes, one to a line.
        val_list: The same for validation.
        test_list: The same for the test.
        cache_dir: Where decoded scenes are kept. By default, the user's cache directory.
    """

    default_mask_threshold: int | None = None
    unscored: tuple[str, ...] = ()

    def __init__(
        self,
        root: Path,
        classes: Path | None = None,
        images: str | None = None,
        masks: str | None = None,
        mask_threshold: int | None = None,
        mask_orientation: MaskOrientation | None = None,
        scale: float = 1.0,
        max_side: int | None = None,
        group_by: str | None = None,
        check_leaks: bool = True,
        train_list: Path | None = None,
        val_list: Path | None = None,
        test_list: Path | None = None,
        cache_dir: Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("scale", scale, MIN_SCALE, MAX_SCALE)
        check_range("mask_threshold", mask_threshold, 1)
        check_range("max_side", max_side, self.crop_size)
        self.root = Path(root)
        self.classes = classes
        self.patterns = (images, masks)
        self.mask_options = MaskOptions(
            mask_threshold or self.default_mask_threshold, mask_orientation
        )
        self.scale = scale
        self.max_side = max_side
        self.group_by = group_by
        self.split_options = replace(self.split_options, check_leaks=check_leaks)
        lists = {"train": train_list, "val": val_list, "test": test_list}
        self.lists = {split: Path(path) for split, path in lists.items() if path}
        self.cache_directory = Path(cache_dir or CACHE_DIRECTORY) / "scenes"

    @property
    def title(self) -> str:
        """The data set's name in results."""
        return self.root.resolve().name

    def find_pairs(self) -> list[Pair]:
        """Return the images and their masks."""
        return find_pairs(self.root, *self.patterns)

    def class_table(self) -> ClassTable | None:
        """Return the classes, or None to take them from the masks."""
        return read_class_table(Path(self.classes)) if self.classes else None

    def load(self) -> DataInfo:
        pairs, explicit_splits = self._select_pairs()
        options = self.get_read_options(self.read_options)
        sources = open_sources([pair.image for pair in pairs], options, self.training_info)
        if options.nodata is None and not (self.training_info or self.resumed_info):
            read_all(check_zero_border, sources, "Checking borders")
        largest = max(max(source.grid.size) for source in sources)
        scale = min(self.scale, self.max_side / largest) if self.max_side else self.scale
        cached = self._cache_pairs(pairs, sources, scale)
        masks = [pair.mask for pair in cached]
        table, lookups = resolve_classes(
            masks, self.class_table() or self.get_run_classes(), self.ignore
        )
        splits = self._split_pairs(pairs, explicit_splits, sources, cached)
        scenes = [pair.open(lookup) for pair, lookup in zip(cached, lookups, strict=True)]
        self.evaluation_windows = {
            split: [(scenes[i], cached[i].grid.window) for i in indices]
            for split, indices in splits.items()
        }
        entries = (
            f"{s}{cached[i].file_digests}{lookups[i].tolist()}" for s in splits for i in splits[s]
        )
        fields: dict[str, Any] = {
            "name": self.title,
            "sizes": {split: len(indices) for split, indices in splits.items()},
            "fingerprint": compute_digest(*table.names, *entries),
        }
        if self.training_info:
            return self.describe_test_data(table.names, **fields)
        counts = torch.tensor(
            [count_classes([m], [x], len(table.names)) for m, x in zip(masks, lookups, strict=True)]
        )
        for split, indices in splits.items():
            if (class_count := int(counts[indices].any(0).sum())) < (2 if split == "train" else 1):
                raise InputError(
                    f"{pairs[indices[0]].mask}: the {split} masks hold {class_count} class(es)"
                )
        train = splits["train"]
        class_counts = counts[train].sum(0).tolist()
        self.log_classes(table.names, class_counts, sum(cached[i].grid.window.area for i in train))
        self.training_scenes = [scenes[i] for i in train]
        self.sampler = UniformSampler(self.training_scenes, counts[train].sum(1).tolist())
        sums = merge_band_sums(
            torch.tensor(cached[i].band_sums, dtype=torch.float64) for i in train
        )
        percentiles = torch.tensor([cached[i].low_percentiles for i in train])
        return DataInfo(
            task=self.task,
            class_counts=class_counts,
            scale=scale,
            crop_size=self.crop_size,
            unscored=[name for name in self.unscored if name in table.names],
            mirror_nodata=self.resumed_info.mirror_nodata if self.resumed_info else True,
            low_percentiles=percentiles.nanmedian(0).values.tolist(),
            **fields | table.to_info_fields() | compute_band_statistics(sums),
            **describe_sources(sources, [pair.grid.size for pair in cached], options),
        )

    def _select_pairs(self) -> tuple[list[Pair], list[str | None]]:
        """Return the pairs to use, and the split that a list or a directory gives each."""
        pairs = self.find_pairs()
        listed = read_split_lists(self.lists, pairs)
        by_directory = find_directory_splits(PurePath(pair.name).parts[:-1] for pair in pairs)
        splits = [
            listed.get(pair.key, split) for pair, split in zip(pairs, by_directory, strict=True)
        ]
        # A list is the whole of its split. Unlisted files of other directories keep theirs.
        complete = ["test"] if self.training_info else list(self.lists)
        is_used = [
            pair.key in listed
            or not ("test" in self.lists if self.training_info else (split or "train") in complete)
            for pair, split in zip(pairs, splits, strict=True)
        ]
        if not all(is_used):
            log.info("Left out %d scene(s) that the lists do not name.", is_used.count(False))
        indices = [index for index, used in enumerate(is_used) if used]
        return [pairs[i] for i in indices], [splits[i] for i in indices]

    def _cache_pairs(
        self, pairs: list[Pair], sources: list[FileSource], scale: float
    ) -> list[CachedPair]:
        def cache_pair(index: int) -> CachedPair:
            source = sources[index]
            assert isinstance(source, Raster)
            info = self.training_info
            size = (
                compute_network_size(source, info) if info else scale_size(source.grid.size, scale)
            )
            return load_cached_pair(
                source, pairs[index].mask, size, self.mask_options, self.cache_directory
            )

        return read_all(cache_pair, range(len(pairs)), "Caching scenes")

    def _split_pairs(
        self,
        pairs: list[Pair],
        explicit_splits: list[str | None],
        sources: list[FileSource],
        cached: list[CachedPair],
    ) -> SplitIndices:
        is_drawn = not (self.training_info or self.resumed_info)
        group_by = self.group_by or (None if is_drawn and "train" not in self.lists else "file")
        groups = select_groups(pairs, explicit_splits, group_by, self.split_options)
        items = [
            Item(
                pair.name, cached[i].identity, groups[i], explicit_split=explicit_splits[i],
                footprint=sources[i].grid.compute_footprint(FOOTPRINT_MARGIN),
            )
            for i, pair in enumerate(pairs)
        ]  # fmt: skip
        splits = self.split_items(items, self.split_options)
        if is_drawn:
            sizes = ", ".join(f"{len(indices)} {split}" for split, indices in splits.items())
            log.info("Split %d group(s) into scenes: %s.", len(set(groups)), sizes)
        return splits

"""The user's own images, in a directory for each class."""

import logging
import statistics
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_modules.images.in_memory import InMemoryImages, Labelled, Source
from lit_rotinv.datasets.formats import describe_sources, open_sources
from lit_rotinv.datasets.identity import Identity, IdentityReader
from lit_rotinv.datasets.image_sources import FileSource
from lit_rotinv.datasets.leaks import FOOTPRINT_MARGIN, Item
from lit_rotinv.datasets.resolution import compute_network_size
from lit_rotinv.datasets.splits import SplitOptions, find_directory_splits, get_group_key
from lit_rotinv.errors import InputError, check_range, raise_all
from lit_rotinv.io.listing import check_links, find_images, get_relative_name
from lit_rotinv.io.parallel import read_all, try_each
from lit_rotinv.io.raster import Raster, ReadOptions
from lit_rotinv.io.strips import resize_strips

log = logging.getLogger(__name__)
MIN_DEFAULT_SIZE = 32
MAX_DEFAULT_SIZE = 224
MAX_VALUE_COUNT = 8 * 10**9


class _Location(NamedTuple):
    """A file's split directory, its class, and its directories inside that of the class."""

    split: str | None
    class_name: str
    subdirectories: tuple[str, ...]


def _check_decoding(path: Path, options: ReadOptions) -> None:
    Raster(path, options).sample_pixels()


class ImageFolder(InMemoryImages):
    """`root/<class>/...` or `root/<train|val|test>/<class>/...`.

    Args:
        root: The directory.
        image_size: Images are resized to a square of this size. By default it is their median
            size, clamped to 32 to 224.
        bands: The bands to use, by number from 1 or by name. By default all except alpha.
        group_by: What must stay in one split: `file`, `folder`, or a regular expression that finds
            the group's name in the file's path. By default, directories inside a class's.
        val_fraction: Each class's fraction for validation, unless there is a directory for it.
        test_fraction: The same for the test.
        nodata: A fill value that the files do not tag as nodata; nan if there is none.
        offset: Added to the values of files without scale or offset tags.
        check_leaks: If False, overlapping footprints and re-encoded copies may cross splits.
    """

    def __init__(
        self,
        root: Path,
        image_size: int | None = None,
        bands: list[int | str] | None = None,
        group_by: str | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        nodata: float | None = None,
        offset: float | None = None,
        check_leaks: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("image_size", image_size, 8)
        self.root = Path(root)
        self.image_size = image_size
        self.group_by = group_by
        self.read_options = ReadOptions(bands, nodata=nodata, offset=offset)
        self.split_options = SplitOptions(val_fraction, test_fraction, self.split_seed, check_leaks)

    def read(self) -> Source:
        paths = find_images(self.root)
        check_links(paths)
        names = [get_relative_name(path, self.root) for path in paths]
        locations = self._locate_files(names)
        classes = self._get_classes(locations)
        labels = [classes.index(location.class_name) for location in locations]
        options = self.get_read_options(self.read_options)
        sources = self._open_images(paths, options)
        size = self._select_size(sources)

        def decode_image(source: FileSource) -> tuple[Tensor, Identity]:
            assert isinstance(source, Raster)
            if self.training_info:
                compute_network_size(source, self.training_info)
            reader = IdentityReader(source, read_whole=source.orientation != 1)
            image = torch.cat(list(resize_strips(reader, source.grid.size, (size, size))), 1)
            is_8_bit = source.dtype == "uint8" and not source.is_scaled and not image.isnan().any()
            return image.round().byte() if is_8_bit else image, reader.get_identity()

        images, identities = zip(*read_all(decode_image, sources, "Reading images"), strict=True)
        items = [
            Item(
                name, identities[i], self._get_group(name, locations[i]), labels[i],
                locations[i].split, sources[i].grid.compute_footprint(FOOTPRINT_MARGIN),
            )
            for i, name in enumerate(names)
        ]  # fmt: skip
        splits = {
            split: Labelled(
                torch.stack([images[i] for i in indices]) if indices else torch.empty(0),
                torch.tensor([labels[i] for i in indices], dtype=torch.long),
            )
            for split, indices in self.split_items(items, self.split_options).items()
        }
        log.info("Classes: %s", ", ".join(classes))
        extra = describe_sources(sources, [(size, size)] * len(sources), options)
        extra["source_size"] = max(max(source.grid.size) for source in sources)
        return Source(self.root.resolve().name, classes, splits, extra)

    def _open_images(self, paths: list[Path], options: ReadOptions) -> list[FileSource]:
        try:
            return open_sources(paths, options, self.training_info)
        except InputError as error:
            # Truncation shows only in decoding. One message lists both kinds of problem.
            results = try_each(partial(_check_decoding, options=options), paths, "Reading images")
            problems = [*str(error).splitlines(), *(str(result) for result in results if result)]
            raise_all(list(dict.fromkeys(problems)))
            raise

    def _select_size(self, sources: list[FileSource]) -> int:
        median = round(statistics.median(min(source.grid.size) for source in sources))
        size = self.image_size or min(max(median, MIN_DEFAULT_SIZE), MAX_DEFAULT_SIZE)
        size = self.training_info.image_size or size if self.training_info else size
        if len(sources) * sources[0].band_count * size**2 > MAX_VALUE_COUNT:
            raise InputError(
                f"{self.root}: {len(sources)} images of {size}×{size} exceed the limit of "
                f"{MAX_VALUE_COUNT:,} values in memory; lower --data.image_size"
            )
        return size

    def _locate_files(self, names: list[str]) -> list[_Location]:
        directories = [PurePath(name).parts[:-1] for name in names]
        splits = find_directory_splits(parts[:1] for parts in directories)
        # Without classes below it, `train` is the class of railway trains.
        if (
            not any(
                len(parts) > 1 for parts, split in zip(directories, splits, strict=True) if split
            )
            and len(set(splits) - {None}) < 2
        ):
            splits = [None] * len(names)
        locations = []
        problems = []
        for name, parts, split in zip(names, directories, splits, strict=True):
            parts = parts[1:] if split else parts
            if parts:
                locations.append(_Location(split, parts[0], parts[1:]))
            else:
                problems.append(f"{self.root / name}: lies outside the class directories")
        raise_all(problems)
        return locations

    def _get_classes(self, locations: list[_Location]) -> list[str]:
        found = sorted({location.class_name for location in locations})
        if self.training_info:
            classes = self.training_info.classes
            raise_all(
                [f"{self.root}: the run has no class {x!r}" for x in found if x not in classes]
            )
            return classes
        trained = {
            location.class_name for location in locations if location.split in (None, "train")
        }
        if untrained := [name for name in found if name not in trained]:
            raise InputError(f"{self.root}: no training image of class {', '.join(untrained)}")
        has_splits = {location.split is None for location in locations}
        if len(has_splits) > 1 and any(location.split == "train" for location in locations):
            stray = next(location.class_name for location in locations if location.split is None)
            raise InputError(
                f"{self.root / stray}: is beside the train directory, but is not named val or test"
            )
        if len(found) < 2:
            raise InputError(
                f"{self.root}: needs a directory for each class, but has only {found[0]!r}"
            )
        return found

    def _get_group(self, name: str, location: _Location) -> str:
        if location.subdirectories and self.group_by in (None, "folder"):
            # One scene may have a directory inside several classes.
            return "/".join([location.split or "", *location.subdirectories])
        return get_group_key(name, self.group_by or "file")

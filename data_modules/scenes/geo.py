"""Georeferenced imagery of any size, with polygons, points or a label raster."""

import logging
import random
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import torch

from data_modules.scenes.base import MAX_SCALE, MIN_SCALE, SceneDataModule
from lit_rotinv.datasets.class_files import read_class_table
from lit_rotinv.datasets.formats import describe_sources, open_sources
from lit_rotinv.datasets.ground import Ground, LabeledSite
from lit_rotinv.datasets.ground_splits import select_block_size, select_gap
from lit_rotinv.datasets.image_sources import FileSource, group_band_files
from lit_rotinv.datasets.info import (
    DataInfo,
    compute_band_statistics,
    compute_band_sums,
    compute_low_percentiles,
)
from lit_rotinv.datasets.label_files import (
    LabelFile,
    LabelOptions,
    Outside,
    VectorFile,
    open_labels,
)
from lit_rotinv.datasets.resolution import compute_network_size, select_default_scale
from lit_rotinv.datasets.samplers import LabelSampler
from lit_rotinv.datasets.sites import build_sites
from lit_rotinv.datasets.splits import SPLITS
from lit_rotinv.errors import InputError, check_range, raise_all
from lit_rotinv.io.digests import compute_digest, compute_file_fingerprint
from lit_rotinv.io.fill_values import check_zero_border
from lit_rotinv.io.grid import scale_size
from lit_rotinv.io.listing import find_images
from lit_rotinv.io.parallel import read_all
from lit_rotinv.io.vector import read_layer, split_layer_name

log = logging.getLogger(__name__)
# Validation runs many times, so on large data it uses a seeded subset of this many windows.
MAX_VALIDATION_WINDOWS = 32
# Each checkpoint stores the ground that the run has seen: beyond this count, as bounding boxes.
MAX_EXACT_FOOTPRINTS = 10_000


class GeoData(SceneDataModule):
    """Imagery and labels in any CRS, read by window and split by ground.

    Args:
        images: A raster, a directory, a glob pattern or a VRT, or a list of them. Adjacent files
            form a mosaic, and files of one footprint are dates.
        labels: A vector file (FILE or FILE:LAYER) of polygons and points, or a label raster.
        label_field: The attribute that holds each feature's class name or integer value. Without
            it, all features are one class, named after the file.
        outside: What the ground outside the polygons is. `auto` means `background` for one class,
            and `unlabelled` for several.
        classes: A table of class names with their values or colors.
        stack_bands: Whether the files are the bands of one image, in the order of their names.
        aoi: A vector file. Only the ground inside its polygons is used.
        val_aoi: A vector file of the validation ground. By default blocks are drawn.
        test_aoi: The same for the test.
        block_size: The side of a block of the split, in pixels. By default it gives about 64.
        gap: The distance between the ground of two splits, in pixels. By default 1/16 of a block.
        scale: Resize the imagery by this factor for the network. By default from its pixel size.
    """

    def __init__(
        self,
        images: Path | list[Path],
        labels: Path,
        label_field: str | None = None,
        outside: Outside = "auto",
        classes: Path | None = None,
        stack_bands: bool = False,
        aoi: Path | None = None,
        val_aoi: Path | None = None,
        test_aoi: Path | None = None,
        block_size: int | None = None,
        gap: int | None = None,
        scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("block_size", block_size, 4)
        check_range("gap", gap, 0)
        check_range("scale", scale, MIN_SCALE, MAX_SCALE)
        self.images = list(map(Path, images)) if isinstance(images, list) else [Path(images)]
        self.labels = Path(labels)
        self.label_field = label_field
        self.outside = outside
        self.classes = classes
        self.stack_bands = stack_bands
        self.aoi = aoi
        self.split_areas = {"test": test_aoi, "val": val_aoi}
        self.block_size = block_size
        self.gap = gap
        self.scale = scale

    def load(self) -> DataInfo:
        sources = self._open_images()
        label_file = self._open_labels()
        sites = build_sites(sources)
        label_file.check_overlap([site.dates[0] for site in sites])
        run = self.training_info
        scale = run.scale if run else self.scale or select_default_scale(sites[0].grid)
        sizes = [
            compute_network_size(s.dates[0], run) if run else scale_size(s.grid.size, scale)
            for s in sites
        ]
        aoi = read_layer(self.aoi) if self.aoi else None
        labeled_sites = [
            LabeledSite(site, size, label_file, aoi)
            for site, size in zip(sites, sizes, strict=True)
        ]
        self.ground = Ground(labeled_sites, len(label_file.table.names), label_file.path)
        if aoi and not self.ground.pixel_count:
            raise aoi.make_disjoint_error(sources[0].path, sources[0].grid)
        self._split_ground(scale)
        fields = self._describe_splits(sources, label_file)
        if run:
            return self.describe_test_data(label_file.table.names, **fields)
        resized = [scale_size(source.grid.size, scale) for source in sources]
        return DataInfo(
            task=self.task,
            scale=scale,
            crop_size=self.crop_size,
            stack_bands=self.stack_bands,
            has_balanced_crops=label_file.is_sparse,
            scene_pixels=int(
                np.mean([window.area for _, window in self.evaluation_windows["val"]])
            ),
            **fields | label_file.table.to_info_fields(),
            **describe_sources(sources, resized, self.read_options),
            **self._prepare_training(label_file, fields["sizes"]),
        )

    def _open_images(self) -> list[FileSource]:
        found = dict.fromkeys(path for source in self.images for path in find_images(source))
        paths = [path for path in found if path.resolve() != self.labels.resolve()]
        if not paths:
            raise InputError(f"{self.labels}: is given as both the images and the labels")
        inputs: Any = group_band_files(paths) if self.stack_bands else paths
        sources = open_sources(inputs, self.read_options, self.training_info)
        raise_all(
            [
                f"{source.path}: has no CRS or no geotransform. Assign them with `gdal_edit`, or "
                "use the mask_folder preset"
                for source in sources
                if not source.grid.is_on_earth
            ]
        )
        if not self.training_info and self.read_options.nodata is None:
            read_all(check_zero_border, sources, "Checking borders")
        return sources

    def _open_labels(self) -> LabelFile:
        table = read_class_table(Path(self.classes)) if self.classes else self.get_run_classes()
        run = self.training_info
        is_sparse_run = run is not None and run.has_balanced_crops
        outside = "unlabelled" if self.outside == "auto" and is_sparse_run else self.outside
        options = LabelOptions(
            self.label_field, outside, table, self.ignore, is_inherited=run is not None
        )
        label_file = open_labels(self.labels, options)
        if isinstance(label_file, VectorFile):
            label_file.log_outside_rule("--data.outside")
        if len(label_file.table.names) < 2:
            raise InputError(
                f"{label_file.path}: holds one class, and two are needed. Name the class attribute "
                "with --data.label_field, or set --data.outside background"
            )
        return label_file

    def _split_ground(self, scale: float) -> None:
        block_size = self.block_size or select_block_size(self.ground.pixel_count / scale**2)
        gap = select_gap(block_size) if self.gap is None else self.gap
        if self.training_info:
            self.regions = self.ground.select_unseen(self.lineage, gap * scale)
            return
        areas = {split: read_layer(path) for split, path in self.split_areas.items() if path}
        self.regions = self.ground.split(
            self.split_options, max(round(block_size * scale), 1), gap * scale, areas, self.lineage
        )
        log.info("Split the ground into blocks of %d pixels, with a gap of %d.", block_size, gap)
        for split in SPLITS:
            pairs = zip(self.ground.sites, self.regions, strict=True)
            footprints = [x for site, regions in pairs for x in site.to_footprints(regions[split])]
            if split != "test" and len(footprints) > MAX_EXACT_FOOTPRINTS:
                footprints = shapely.envelope(footprints)
            self.lineage = self.lineage.extend(split, [], footprints)

    def _describe_splits(self, sources: list[FileSource], label_file: LabelFile) -> dict[str, Any]:
        names = label_file.table.names
        for split in ["test"] if self.training_info else ["val", "test"]:
            windows, counts = self.ground.list_evaluation_windows(self.regions, split)
            if not windows:
                area = self.split_areas[split] or label_file.path
                cause = (
                    "that the run has not seen" if self.training_info else f"for the {split} split"
                )
                raise InputError(f"{area}: leaves no labelled ground {cause}")
            if absent := [name for name, count in zip(names, counts, strict=True) if not count]:
                log.info("The %s ground has no %s.", split, ", ".join(absent))
            random.Random(self.split_options.seed).shuffle(windows)
            self.evaluation_windows[split] = windows[
                : MAX_VALIDATION_WINDOWS if split == "val" else None
            ]
        files = [path for source in sources for path in source.files]
        outlines = (
            shapely.get_coordinates(regions[s]).round(3).tobytes()
            for regions in self.regions
            for s in SPLITS
        )
        digests = read_all(compute_file_fingerprint, files, "Hashing images")
        return {
            "name": split_layer_name(self.labels)[0].stem,
            "sizes": {split: len(self.evaluation_windows.get(split, [])) for split in SPLITS},
            "fingerprint": compute_digest(
                *names, *digests, label_file.compute_fingerprint(), *outlines
            ),
        }

    def _prepare_training(self, label_file: LabelFile, sizes: dict[str, int]) -> dict[str, Any]:
        """Create the sampler, and return the statistics of the training ground."""
        cells, counts, self.training_scenes = self.ground.count_split(self.regions, "train")
        totals = counts.sum(0)
        names = label_file.table.names
        if np.count_nonzero(totals) < 2:
            raise InputError(f"{label_file.path}: the training ground holds fewer than two classes")
        if absent := [name for name, count in zip(names, totals, strict=True) if not count]:
            log.warning(
                "No valid training pixel is %s, so that cannot be learned.", ", ".join(absent)
            )
        sizes["train"] = len(cells)
        self.sampler = LabelSampler(self.training_scenes, cells, counts)
        self.log_classes(names, totals.tolist(), self.ground.count_training_pixels(self.regions))
        sample = torch.from_numpy(self.ground.sample_pixels(self.training_scenes, cells))
        return {
            "class_counts": [round(count) for count in totals.tolist()],
            "low_percentiles": compute_low_percentiles(sample).tolist(),
            **compute_band_statistics(compute_band_sums(sample)),
        }

    def write_split(self, directory: Path) -> None:
        from lit_rotinv.datasets.figures import write_split_figure  # Imports matplotlib.

        self.ground.write_regions(self.regions, directory / "split.gpkg")
        write_split_figure(self.ground, self.regions, directory / "split.png")

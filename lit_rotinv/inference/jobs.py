"""Opening the inputs of one `predict` call, and writing their results."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lit_rotinv.datasets.formats import RunReader
from lit_rotinv.datasets.ground import project_area
from lit_rotinv.datasets.image_sources import FileSource, ResizedSource
from lit_rotinv.datasets.label_sources import Region
from lit_rotinv.datasets.resolution import compute_network_size
from lit_rotinv.datasets.sites import find_neighbors
from lit_rotinv.errors import InputError
from lit_rotinv.hardware import get_launcher_ranks
from lit_rotinv.inference.classification import classify_patches, compute_patch_counts, write_table
from lit_rotinv.inference.engine import Engine
from lit_rotinv.inference.inputs import Input
from lit_rotinv.inference.map_files import MapFiles, MapOptions
from lit_rotinv.inference.map_format import MapFormat
from lit_rotinv.inference.map_writer import MapWriter, get_part_window
from lit_rotinv.inference.parts import Part
from lit_rotinv.inference.preview import RecordedSource
from lit_rotinv.inference.scenes import ScenePrediction, Strip, predict_scenes
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.io.digests import compute_digest, get_file_stamp
from lit_rotinv.io.grid import Size
from lit_rotinv.io.parallel import try_each
from lit_rotinv.io.raster import Raster
from lit_rotinv.io.source import ImageSource
from lit_rotinv.io.vector import Layer
from lit_rotinv.models.checkpoint import NormalizedModel

log = logging.getLogger(__name__)


@dataclass
class Predictions:
    """The files written, the maps that were already up to date, and a message for each failure."""

    written: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)


@dataclass
class Job:
    """An opened input. `patch_counts` is set if a classifier maps it."""

    source: FileSource
    stem: Path
    network_size: Size
    patch_counts: Size | None = None
    neighbors: Sequence[FileSource] = ()
    aoi: Region | None = None


@dataclass
class JobRunner:
    """The state of one call to `predict`."""

    model: NormalizedModel
    output_directory: Path
    digest: str
    overwrite: bool
    result: Predictions
    # What each output path belongs to, in lower case, as macOS and Windows compare paths.
    owners: dict[str, str] = field(default_factory=dict)

    @property
    def table_path(self) -> Path:
        return self.output_directory / "predictions.csv"

    def open_inputs(self, inputs: list[Input], reader: RunReader, any_scale: bool) -> list[Job]:
        info = self.model.data
        paths = [
            p
            for item in inputs
            for p in (item.paths if isinstance(item.paths, list) else [item.paths])
        ]
        self.owners = {str(path.resolve()).lower(): f"the input {path}" for path in paths}

        def open_input(item: Input) -> Job:
            source = reader.open(item.paths)
            if info.image_size and (counts := compute_patch_counts(source, info, any_scale)):
                size = (counts[0] * info.image_size, counts[1] * info.image_size)
                return Job(source, item.stem, size, counts)
            return Job(source, item.stem, compute_network_size(source, info, any_scale))

        results = list(try_each(open_input, inputs, "Checking images"))
        self.result.failures += [str(job) for job in results if isinstance(job, InputError)]
        return [job for job in results if isinstance(job, Job)]

    def plan_maps(
        self, jobs: list[Job], options: MapOptions, area: Layer | None
    ) -> list[tuple[Job, MapWriter]]:
        """Return the maps, or parts of maps, that this process has to write."""
        rank, world_size, _ = get_launcher_ranks()
        neighbors, dates = find_neighbors([job.source for job in jobs])
        total = sum(job.source.grid.window.area for job in jobs)
        if area:
            self.owners[str(area.path.resolve()).lower()] = f"the area of interest {area.path}"
        writers = []
        for index, job in enumerate(jobs):
            job.neighbors = [jobs[i].source for i in neighbors[index] if dates[i] == dates[index]]
            is_divided = job.source.grid.window.area * world_size > total
            try:
                writer = self._create_writer(
                    job, options, (rank, world_size) if is_divided else (0, 1)
                )
                if not is_divided and index % world_size != rank:
                    continue
                if not self.overwrite and writer.files.is_current(writer.part.digest):
                    self.result.skipped.append(writer.files.get_path("map"))
                    continue
                writer.files.check_overwrite(self.overwrite)
                if area and not job.source.grid.is_on_earth:
                    raise job.source.make_error(
                        f"is not georeferenced, so {area.path} cannot apply"
                    )
                job.aoi = Region(writer.grid, project_area(area, writer.grid)) if area else None
                if job.aoi is None or len(job.aoi.polygons):
                    writers.append((job, writer))
                else:
                    log.info("%s lies outside the area of interest.", job.source.path)
            except InputError as error:
                self.result.failures.append(str(error))
        if area and jobs and not any(len(area.query(job.source.grid)) for job in jobs):
            raise area.make_disjoint_error(jobs[0].source.path, jobs[0].source.grid)
        return writers

    def _create_writer(self, job: Job, options: MapOptions, part: tuple[int, int]) -> MapWriter:
        source = job.source
        map_format = MapFormat.from_info(self.model.data)
        grid = source.grid.resize(job.patch_counts or source.grid.size)
        if options.polygons and not grid.has_transform:
            raise source.make_error("has no geotransform, which polygons need")
        is_tiff = source.is_georeferenced or map_format.dtype != "uint8"
        files = MapFiles(job.stem, ".tif" if is_tiff else ".png", options, grid.is_on_earth)
        outputs = {str(path.resolve()).lower(): path for path in files.list_requested().values()}
        # Replacing a map removes its companions, also those that are not requested.
        for path in (*reversed(outputs.values()), *files.list_existing() * self.overwrite):
            if (key := str(path.resolve()).lower()) in self.owners:
                raise source.make_error(f"its result {path} would replace {self.owners[key]}")
        self.owners |= dict.fromkeys(outputs, f"the result of {source.path}")
        paths = [path for member in (source, *job.neighbors) for path in member.files]
        digest = compute_digest(self.digest, job.stem.name, *map(get_file_stamp, paths))
        georeferencing: Any = (source.gcps, source.rpcs) if isinstance(source, Raster) else ()
        return MapWriter(
            files, grid, map_format, Part(job.stem.parent, digest, *part), *georeferencing
        )

    def write_maps(
        self, engine: Engine, tiler: Tiler, writers: list[tuple[Job, MapWriter]]
    ) -> None:
        total = sum(get_part_window(writer.grid, writer.part).area for _, writer in writers)
        progress = tqdm(
            desc="Predicting",
            total=total,
            unit="px",
            unit_scale=True,
            leave=False,
            delay=2,
            disable=None,
        )

        def track(strips: Iterator[Strip]) -> Iterator[Strip]:
            for strip in strips:
                progress.update(strip[0].area)
                yield strip

        with progress:
            for (_, writer), (source, strips) in zip(
                writers, self._predict_maps(engine, tiler, writers), strict=True
            ):
                assert isinstance(source, RecordedSource)
                try:
                    self.result.written += writer.write(track(strips), source.thumbnail)
                except InputError as error:
                    self.result.failures.append(str(error))

    def _predict_maps(
        self, engine: Engine, tiler: Tiler, writers: list[tuple[Job, MapWriter]]
    ) -> Iterator[tuple[ImageSource, Iterator[Strip]]]:
        info = self.model.data
        parts = (
            (job, RecordedSource(job.source), get_part_window(w.grid, w.part)) for job, w in writers
        )
        if info.is_segmentation:
            scenes = (
                ScenePrediction(
                    source, job.network_size, tiler, len(info.classes), job.neighbors, rows, job.aoi
                )
                for job, source, rows in parts
            )
            for scene, strips in predict_scenes(engine, scenes):
                yield scene.source, strips
            return
        for job, source, rows in parts:
            assert job.patch_counts is not None
            yield source, classify_patches(engine, source, job.patch_counts, info, rows, job.aoi)

    def write_table(self, engine: Engine, jobs: list[Job]) -> None:
        if not jobs:
            return
        rank, world_size, _ = get_launcher_ranks()

        def read_image(index: int) -> tuple[int, Tensor]:
            image = torch.from_numpy(
                ResizedSource(jobs[index].source, jobs[index].network_size).read()
            )
            if image[0].isnan().all():
                raise jobs[index].source.make_error("holds only nodata")
            return index, image

        def read_images() -> Iterator[tuple[int, Tensor]]:
            for item in try_each(read_image, range(rank, len(jobs), world_size), "Predicting"):
                if isinstance(item, InputError):
                    self.result.failures.append(str(item))
                else:
                    yield item

        rows = []
        for index, output in engine.map(read_images()):
            confidence, label = output.max(0)
            name = self.model.data.classes[int(label)]
            rows.append((index, str(jobs[index].source.path), name, round(float(confidence), 4)))
        digest = compute_digest(self.digest, *(get_file_stamp(job.source.path) for job in jobs))
        part = Part(self.output_directory, digest, rank, world_size)
        self.result.written += write_table(self.table_path, rows, part)

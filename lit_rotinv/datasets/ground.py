"""Georeferenced imagery and labels, combined into the scenes of each split."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from lit_rotinv.datasets.ground_splits import (
    Regions,
    Unit,
    assign_units,
    concatenate_polygons,
    intersect_polygons,
    separate_regions,
    subtract_polygons,
)
from lit_rotinv.datasets.image_sources import (
    CACHE_BLOCK_SIZE,
    CACHE_BYTES,
    BlockCache,
    CachedSource,
    ResizedSource,
)
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.label_files import LabelFile
from lit_rotinv.datasets.label_sources import (
    CachedLabels,
    Counts,
    LabelSource,
    Region,
    RegionLabels,
    Scene,
    VectorLabels,
)
from lit_rotinv.datasets.lineage import SEEN_SPLITS, Lineage
from lit_rotinv.datasets.sites import Site
from lit_rotinv.datasets.splits import SPLITS, SplitOptions
from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import atomic_path
from lit_rotinv.io.grid import Geometries, Grid, Size, Window, make_boxes
from lit_rotinv.io.source import DerivedSource, ImageSource, Pixels
from lit_rotinv.io.vector import POLYGON_DIMENSION, Layer, repair_geometries, write_polygons

log = logging.getLogger(__name__)
# Above this many pixels, class counts come from the polygons' areas, and disregard nodata.
MAX_EXACTLY_COUNTED_PIXELS = 64_000_000
EVALUATION_CELL_SIZE = 512
# The context around an evaluation cell, as prediction would give it. It is not scored.
EVALUATION_MARGIN = 32
SAMPLED_CELL_COUNT = 64


class _TrainingImage(DerivedSource):
    """`source` with the held-out ground as nodata, so that no training crop shows it."""

    def __init__(self, source: ImageSource, held_out: Region) -> None:
        super().__init__(source)
        self.held_out = held_out

    def read_inside(self, window: Window) -> Pixels:
        pixels = self.source.read(window)
        pixels[:, self.held_out.contains(window)] = np.nan
        return pixels


def project_area(layer: Layer, grid: Grid) -> Geometries:
    """Return the polygons of an area of interest in the pixel coordinates of `grid`."""
    geometries = layer.project(grid)[1]
    return geometries[shapely.get_dimensions(geometries) == POLYGON_DIMENSION]


def list_cells(polygons: Geometries, grid: Grid, size: int) -> list[Window]:
    """Return the cells of a lattice of `size` that overlap `polygons`, in row-major order."""
    if not len(polygons):
        return []
    extent = Window.from_bounds(*shapely.total_bounds(polygons)).intersect(grid.window)
    cells = list(extent.split(size, size)) if extent.area else []
    interiors = make_boxes(cells, -0.25)
    indices = np.unique(shapely.STRtree(polygons).query(interiors, "intersects")[0])
    return [cells[index] for index in indices]


class LabeledSite:
    """A site and its labels at the size that the network receives.

    Attributes:
        grid: The resized grid.
        images: The resized mosaic of each date.
        native_image: The first date before resizing.
        labels: The labels on that grid.
        area: The polygons that are inside both the imagery and the area of interest.
    """

    def __init__(self, site: Site, size: Size, label_file: LabelFile, aoi: Layer | None) -> None:
        self.grid = site.grid.resize(size)
        self.images: list[ImageSource] = [ResizedSource(date, size) for date in site.dates]
        self.native_image = site.dates[0]
        self.labels = label_file.project(site.grid, size)
        self.is_sparse = label_file.is_sparse
        factors = np.array([size[1] / site.grid.width, size[0] / site.grid.height])
        outlines = shapely.transform(site.outlines, lambda points: points * factors)
        # The buffer closes the slivers between reprojected chips.
        union = shapely.union_all(shapely.buffer(outlines, 0.5, join_style="mitre"))
        self.area = shapely.get_parts(shapely.intersection(union, self.grid.window.box))
        if aoi:
            self.area = intersect_polygons(self.area, project_area(aoi, self.grid))

    def from_footprints(self, footprints: Geometries) -> Geometries:
        """Return the pixel coordinates of the `Lineage` footprints that are near this site."""
        nearby = footprints[shapely.intersects(footprints, self.grid.compute_footprint(64))]
        return repair_geometries(self.grid.to_pixels(nearby, self.grid.footprint_crs))

    def to_footprints(self, polygons: Geometries) -> Geometries:
        """Return `polygons` as `Lineage` footprints."""
        return self.grid.from_pixels(polygons, self.grid.footprint_crs)


@dataclass
class Ground:
    """The sites of a data set, and the operations that need all of them."""

    sites: list[LabeledSite]
    num_classes: int
    label_path: Path

    def __post_init__(self) -> None:
        self.pixel_count = float(sum(shapely.area(site.area).sum() for site in self.sites))
        date_count = max(len(site.images) for site in self.sites)
        self.is_counted_exactly = self.pixel_count * date_count <= MAX_EXACTLY_COUNTED_PIXELS
        # Crops of large data seldom hit the cache, which then only has to hold one batch.
        self.cache = BlockCache(CACHE_BYTES if self.is_counted_exactly else CACHE_BYTES // 8)
        for site in self.sites:
            site.images = [CachedSource(image, self.cache) for image in site.images]

    def count_classes(self, labels: LabelSource, windows: list[Window]) -> Counts:
        """Return the pixels of each class in each window, exactly if the data are small."""
        count = labels.count_classes if self.is_counted_exactly else labels.estimate_classes
        return count(windows, self.num_classes)

    def list_units(self, site_index: int, area: Geometries, block_size: int) -> list[Unit]:
        """Return the units of one site inside `area` that hold labels."""
        site = self.sites[site_index]
        if site.is_sparse:
            return self._list_sparse_units(site_index, area, block_size)
        blocks = list_cells(area, site.grid, block_size)
        region = Region(site.grid, area)
        counts = sum(
            self.count_classes(RegionLabels(site.labels, region, image), blocks)
            for image in (site.images if self.is_counted_exactly else site.images[:1])
        )
        return [
            Unit(site_index, intersect_polygons(make_boxes([block]), area), row)
            for block, row in zip(blocks, np.asarray(counts), strict=True)
            if row.any()
        ]

    def _list_sparse_units(self, site_index: int, area: Geometries, block_size: int) -> list[Unit]:
        site = self.sites[site_index]
        labels = site.labels
        assert isinstance(labels, VectorLabels)
        union = shapely.union_all(area)
        shapely.prepare(union)
        is_used = (labels.classes != IGNORE_INDEX) & shapely.intersects(union, labels.polygons)
        polygons = labels.polygons[is_used]
        is_cut = ~shapely.contains(union, polygons)
        polygons[is_cut] = shapely.intersection(polygons[is_cut], union)
        areas = shapely.area(polygons)
        if self.is_counted_exactly and len(polygons) <= 5000:
            areas = areas * [self._compute_valid_fraction(site, polygon) for polygon in polygons]
        members = defaultdict(list)
        centers = shapely.point_on_surface(polygons)
        for index in np.flatnonzero(areas > 0).tolist():
            members[centers[index].y // block_size, centers[index].x // block_size].append(index)
        if nodata_count := int((areas == 0).sum()):
            log.warning("%s: %d feature(s) lie on nodata.", self.label_path, nodata_count)
        classes = labels.classes[is_used]
        return [
            Unit(site_index, polygons[ids], np.bincount(classes[ids], areas[ids], self.num_classes))
            for _, ids in sorted(members.items())
        ]

    def _compute_valid_fraction(self, site: LabeledSite, polygon: Geometries) -> float:
        if not polygon.area:
            return 0
        window = Window.from_bounds(*polygon.bounds)
        inside = Region(site.grid, np.array([polygon], object)).contains(window)
        valid = np.any([image.read_validity(window) for image in site.images], 0)
        return float(valid[inside].mean() if inside.any() else valid.mean())

    def split(
        self,
        options: SplitOptions,
        block_size: int,
        gap: float,
        explicit_areas: dict[str, Layer],
        ancestors: Lineage,
    ) -> list[Regions]:
        """Return the regions of each site. Splits without an explicit area are drawn by block."""
        parts: list[dict[str, list[Geometries]]] = [defaultdict(list) for _ in self.sites]
        seen = [site.from_footprints(ancestors.get_footprints(*SEEN_SPLITS)) for site in self.sites]
        units = []
        for index, site in enumerate(self.sites):
            area = site.area
            for split, layer in explicit_areas.items():
                polygons = project_area(layer, site.grid)
                parts[index][split].append(intersect_polygons(area, polygons))
                area = subtract_polygons(area, polygons)
            units += self.list_units(index, area, block_size) if len(area) else []
        if not units:
            raise InputError(
                f"{self.label_path}: no label lies on valid pixels of the training area"
            )
        counts = np.array([unit.counts for unit in units])
        trees = [shapely.STRtree(shapely.buffer(polygons, -0.25)) for polygons in seen]
        is_seen = np.array(
            [trees[u.site_index].query(u.polygons, "intersects").size > 0 for u in units]
        )
        fractions = {s: f for s, f in options.fractions.items() if s not in explicit_areas}
        try:
            splits = assign_units(counts, fractions, options.seed, is_seen)
        except InputError as error:
            hint = ". Ground that the fine-tuned run used is not held out" if is_seen.any() else ""
            raise InputError(f"{self.label_path}: {error}{hint}") from error
        for unit, split in zip(units, splits, strict=True):
            parts[unit.site_index][split].append(unit.polygons)
        regions = [{s: concatenate_polygons(part[s]) for s in SPLITS} for part in parts]
        separated = [separate_regions(r, gap, p) for r, p in zip(regions, seen, strict=True)]
        # If the gap would erase a class from training, its largest unit keeps its surroundings.
        remaining = self.count_split(separated, "train")[1].sum(0)
        for class_index in np.flatnonzero((remaining == 0) & counts.any(0)):
            unit = units[counts[:, class_index].argmax()]
            index = unit.site_index
            seen[index] = concatenate_polygons([seen[index], unit.polygons])
            separated[index] = separate_regions(regions[index], gap, seen[index])
        return separated

    def select_unseen(self, lineage: Lineage, gap: float) -> list[Regions]:
        """Return a run's own test ground if it is all here, or else all that it has not used."""
        footprints = lineage.get_footprints("test")
        tests = [site.from_footprints(footprints) for site in self.sites]
        covered = [intersect_polygons(t, s.area) for t, s in zip(tests, self.sites, strict=True)]
        areas = [shapely.area(concatenate_polygons(parts)).sum() for parts in (tests, covered)]
        if not 0 < len(footprints) <= sum(map(len, tests)) or areas[1] < 0.99 * areas[0]:
            log.info("This is not the run's test ground: using all ground that it has not seen.")
            seen = lineage.get_footprints(*SEEN_SPLITS)
            tests = [subtract_polygons(s.area, s.from_footprints(seen), gap) for s in self.sites]
        empty = concatenate_polygons([])
        return [{"train": empty, "val": empty, "test": test} for test in tests]

    def list_scenes(self, regions: list[Regions], split: str) -> list[tuple[int, Scene]]:
        """Return a scene for each date of each site, labelled only in `split`, with its site."""
        scenes = []
        for index, (site, site_regions) in enumerate(zip(self.sites, regions, strict=True)):
            region = Region(site.grid, site_regions[split])
            held_out = concatenate_polygons([site_regions["val"], site_regions["test"]])
            for image in site.images:
                if split == "train":
                    # The training image replaces the plain one in the cache.
                    assert isinstance(image, CachedSource)
                    masked = _TrainingImage(image.source, Region(site.grid, held_out))
                    image = CachedSource(masked, self.cache)
                labels = CachedLabels(RegionLabels(site.labels, region, image), self.cache)
                scenes.append((index, Scene(image, labels)))
        return scenes

    def count_split(
        self, regions: list[Regions], split: str, cell_size: int = CACHE_BLOCK_SIZE
    ) -> tuple[list[tuple[int, Window]], Counts, list[Scene]]:
        """Return `split`'s labelled cells as (scene index, window), their counts, and scenes."""
        cells = []
        counts = []
        scenes = self.list_scenes(regions, split)
        for scene_index, (site_index, scene) in enumerate(scenes):
            windows = list_cells(regions[site_index][split], scene.labels.grid, cell_size)
            for window, row in zip(windows, self.count_classes(scene.labels, windows), strict=True):
                if row.any():
                    cells.append((scene_index, window))
                    counts.append(row)
        return cells, np.reshape(counts, (-1, self.num_classes)), [scene for _, scene in scenes]

    def list_evaluation_windows(
        self, regions: list[Regions], split: str
    ) -> tuple[list[tuple[Scene, Window]], Counts]:
        """Return windows that score each labelled pixel of `split` once, and the class totals."""
        cells, counts, scenes = self.count_split(regions, split, EVALUATION_CELL_SIZE)
        site_indices = [index for index, site in enumerate(self.sites) for _ in site.images]
        trees = [shapely.STRtree(site_regions[split]) for site_regions in regions]
        windows = []
        for scene_index, cell in cells:
            image, labels = scenes[scene_index]
            tree = trees[site_indices[scene_index]]
            parts = shapely.intersection(tree.geometries[tree.query(cell.box)], cell.box)
            bounds = shapely.total_bounds(parts[shapely.area(parts) > 1e-3]).round(3)
            window = (
                Window.from_bounds(*bounds).expand(EVALUATION_MARGIN).intersect(image.grid.window)
            )
            region = Region(image.grid, make_boxes([cell]))
            windows.append((Scene(image, RegionLabels(labels, region, None)), window))
        return windows, counts.sum(0)

    def count_training_pixels(self, regions: list[Regions]) -> float:
        """Return the pixels of all dates that training could label: not held out, nor in a gap."""
        total = 0.0
        for site, site_regions in zip(self.sites, regions, strict=True):
            area = shapely.area(site_regions["train"]).sum()
            if site.is_sparse:
                area = shapely.area(site.area).sum() - sum(
                    shapely.area(site_regions[s]).sum() for s in ("val", "test")
                )
            total += area * len(site.images)
        return total

    def sample_pixels(self, scenes: Sequence[Scene], cells: list[tuple[int, Window]]) -> Pixels:
        """Return (bands, count) values from cells that are spread evenly over `cells`."""
        selected = cells[:: math.ceil(len(cells) / SAMPLED_CELL_COUNT)]
        blocks = (scenes[index].image.read(cell)[:, ::2, ::2] for index, cell in selected)
        return np.concatenate([block.reshape(len(block), -1) for block in blocks], 1)

    def write_regions(self, regions: list[Regions], path: Path) -> None:
        """Write a GeoPackage whose field `split` is train, val or test."""
        grid = self.sites[0].grid
        is_shared = all(site.grid.crs == grid.crs for site in self.sites)
        crs = grid.crs if is_shared else grid.footprint_crs
        pairs = list(zip(self.sites, regions, strict=True))
        parts = [
            (split, site.grid.from_pixels(r[split], crs)) for site, r in pairs for split in SPLITS
        ]
        names = np.array([split for split, polygons in parts for _ in polygons], object)
        with atomic_path(path) as temporary_path:
            polygons = concatenate_polygons([polygons for _, polygons in parts])
            write_polygons(temporary_path, "split", polygons, crs, {"split": names})

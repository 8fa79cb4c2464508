"""The accuracy of any class map against reference polygons, points or a raster."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
import torch
from torch import Tensor

from lit_rotinv.datasets.class_files import read_class_table
from lit_rotinv.datasets.classes import ClassTable
from lit_rotinv.datasets.ground import project_area
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.label_files import (
    LabelFile,
    LabelOptions,
    Outside,
    RasterFile,
    VectorFile,
    is_foreground_table,
    open_labels,
)
from lit_rotinv.datasets.label_sources import Labels, LabelSource, Region, RegionLabels
from lit_rotinv.errors import InputError
from lit_rotinv.evaluation.scores import compute_confusion, summarize_confusion
from lit_rotinv.inference.map_format import parse_class_tags
from lit_rotinv.io.atomic import write_bytes, write_json
from lit_rotinv.io.grid import Grid
from lit_rotinv.io.raster import Raster
from lit_rotinv.io.text import format_csv, format_markdown_table
from lit_rotinv.io.vector import is_vector_file, read_layer

log = logging.getLogger(__name__)
CHUNK_SIZE = 1024
MEASURES = {"iou": "IoU", "precision": "Precision", "recall": "Recall", "f1": "F1"}


@dataclass(frozen=True)
class Assessment:
    """The flat `metrics`, and the `confusion` matrix of `classes`, whose rows are the reference."""

    metrics: dict[str, float]
    confusion: Tensor
    classes: list[str]

    def __str__(self) -> str:
        rows: list[list[str]] = [
            ["Class", *(f"{title} %" for title in MEASURES.values()), "Reference"]
        ]
        for name, count in zip(self.classes, self.confusion.sum(1).tolist(), strict=True):
            if f"iou/{name}" in self.metrics:
                cells = [f"{100 * self.metrics[f'{key}/{name}']:.2f}" for key in MEASURES]
                rows.append([name, *cells, f"{count:,}"])
        return (
            f"{format_markdown_table(rows)}\n\nOverall accuracy {self.metrics['accuracy']:.2%}, "
            f"kappa {self.metrics['kappa']:.4f}, mIoU {self.metrics['miou']:.2%}, on "
            f"{int(self.confusion.sum()):,} pixels or points."
        )

    def save(self, output_directory: Path) -> None:
        """Write `metrics.json`, `confusion.csv` and `confusion.png`."""
        from lit_rotinv.evaluation.figures import plot_confusion  # Imports matplotlib.
        from lit_rotinv.plotting import save_figure

        metrics_path = output_directory / "metrics.json"
        if metrics_path.exists() and not (output_directory / "confusion.csv").exists():
            raise InputError(f"{metrics_path}: is not a result of assess; choose another --out")
        counts = zip(self.classes, self.confusion.tolist(), strict=True)
        table = [["reference \\ map", *self.classes], *([name, *row] for name, row in counts)]
        write_bytes(output_directory / "confusion.csv", format_csv(table))
        save_figure(
            plot_confusion(self.confusion, self.classes), output_directory / "confusion.png"
        )
        write_json(metrics_path, self.metrics)


def assess(
    map: str | Path,
    reference: str | Path,
    out: str | Path | None = None,
    *,
    label_field: str | None = None,
    aoi: str | Path | None = None,
    outside: Outside = "auto",
    classes: str | Path | None = None,
    ignore: list[str | int] | None = None,
) -> Assessment:
    """Compare a class map with reference labels, on the map's grid.

    Args:
        map: A raster of class values, from any program.
        reference: Polygons, points or a label raster, in any CRS.
        out: The directory for `metrics.json` and the confusion matrix.
        label_field: The attribute that holds each feature's class name or value.
        aoi: Only the ground inside these polygons is compared. Of a run's `split.gpkg`, only the
            test ground is.
        outside: What the ground outside the reference polygons is; see `GeoData`.
        classes: A class table for the map, if it has no `class_<value>` tags.
        ignore: Reference classes that are not compared.

    Raises:
        InputError: A file is invalid, or the two share no labelled pixel or no class.
    """
    raster = Raster(Path(map))
    tags = parse_class_tags(raster.tags)
    table = ClassTable.from_values(list(tags), list(tags.values())) if tags else None
    table = read_class_table(Path(classes)) if classes else table
    map_file = RasterFile(raster, LabelOptions(table=table, min_class_count=1))
    if outside == "auto" and label_field and not is_foreground_table(map_file.table):
        outside = "unlabelled"
    options = LabelOptions(label_field, outside, ignore=ignore or [], min_class_count=1)
    if is_vector_file(reference) and not raster.grid.is_on_earth:
        raise raster.make_error("has no CRS or geotransform, so no vector file can be laid on it")
    is_painted = not is_vector_file(reference) and Raster(Path(reference)).band_count == 3
    if is_painted and tags and raster.palette and not classes:
        colors = [raster.palette[value][:3] for value in tags]
        table = ClassTable(list(tags.values()), colors, list(tags))
    is_rgb = is_painted and not Raster(Path(reference)).palette
    reference_file = open_labels(reference, replace(options, table=table) if is_rgb else options)
    reference_file.check_overlap([raster])
    if isinstance(reference_file, VectorFile) and not reference_file.is_point.all():
        reference_file.log_outside_rule("--outside")
    names, lookup = _match_classes(map_file, reference_file, bool(table), bool(label_field))
    region = _read_region(aoi, raster.grid) if aoi else None
    confusion = torch.zeros(len(names), len(names), dtype=torch.long)
    unmapped_count = 0
    for predicted, labels in _pair_labels(map_file.project(raster.grid), reference_file, region):
        is_labeled = labels != IGNORE_INDEX
        is_compared = is_labeled & (predicted != IGNORE_INDEX)
        unmapped_count += int(is_labeled.sum() - is_compared.sum())
        pair = (predicted[is_compared].astype(np.int64), lookup[labels[is_compared]])
        confusion += compute_confusion(
            torch.from_numpy(pair[0]), torch.from_numpy(pair[1]), len(names)
        )
    if not confusion.any():
        raise InputError(
            f"{reference}: labels no valid pixel of {map}" + f" inside {aoi}" * bool(aoi)
        )
    if unmapped_count:
        log.info(
            "Left out %d reference pixel(s) or point(s) where the map is nodata.", unmapped_count
        )
    result = Assessment(
        summarize_confusion(confusion, names, list(range(len(names)))), confusion, names
    )
    if out is not None:
        result.save(Path(out))
    return result


def _read_region(aoi: str | Path, grid: Grid) -> Region:
    layer = read_layer(aoi)
    if "test" in layer.fields.get("split", ()):
        log.info("%s is a split: comparing its test ground only.", layer.path)
        layer = layer.select(layer.fields["split"] == "test")
    return Region(grid, project_area(layer, grid))


def _match_classes(
    map_file: LabelFile, reference: LabelFile, has_names: bool, has_field: bool
) -> tuple[list[str], np.ndarray]:
    """Return all class names, and the index among them of each reference class."""
    names = list(map_file.table.names)
    values = map_file.table.values or []
    reference_names = reference.table.names
    reference_values = reference.table.values or []
    is_vector = isinstance(reference, VectorFile)
    is_numeric = (
        reference.has_integer_labels
        if isinstance(reference, VectorFile)
        else bool(reference_values)
    )
    matches: list[int | None]
    if is_vector and not has_field and reference_names[-1] not in names:
        if len(names) > 2:
            raise InputError(
                f"{reference.path}: the map has {len(names)} classes, so --label_field must name "
                "the attribute that holds each feature's class"
            )
        # One class, whatever its name: it is the map's nonzero value.
        found = {bool(value): index for index, value in enumerate(values)}
        matches = [found.get(bool(value)) for value in reference_values]
    elif is_numeric and values:
        matches = [values.index(value) if value in values else None for value in reference_values]
    elif has_names or not is_vector:
        matches = [names.index(name) if name in names else None for name in reference_names]
    else:
        raise InputError(
            f"{map_file.path}: has no class names to match those of {reference.path}. Give them "
            "with --classes, or use a field of class values as --label_field"
        )
    unknown = [name for name, match in zip(reference_names, matches, strict=True) if match is None]
    if len(unknown) == len(matches):
        raise InputError(
            f"{reference.path}: none of its classes ({', '.join(unknown)}) is among those of the "
            f"map ({', '.join(names)})"
        )
    if unknown:
        log.warning("The map has no class %s, so it is wrong wherever that is.", ", ".join(unknown))
    for index, name in enumerate(reference_names):
        if matches[index] is None:
            matches[index] = len(names)
            names.append(f"{name} (reference)" if name in names else name)
    return names, np.array(matches, np.int64)


def _pair_labels(
    predicted: LabelSource, reference: LabelFile, region: Region | None
) -> Iterator[tuple[Labels, Labels]]:
    """Yield the map's and the reference's class indices at the same pixels or points."""
    grid = predicted.grid
    windows = list(grid.window.split(CHUNK_SIZE, CHUNK_SIZE))
    if isinstance(reference, VectorFile) and reference.is_point.all() and reference.is_sparse:
        indices, points = reference.layer.project(grid)
        columns, rows = np.floor(shapely.get_coordinates(points)).astype(int).T
        predicted = RegionLabels(predicted, region, None)
        for window in windows:
            inside = (rows >= window.top) & (rows < window.bottom)
            inside &= (columns >= window.left) & (columns < window.right)
            if inside.any():
                labels = predicted.read(window)[
                    rows[inside] - window.top, columns[inside] - window.left
                ]
                yield labels, reference.class_indices[indices[inside]]
        return
    target = RegionLabels(reference.project(grid), region, None)
    for window in windows:
        labels = target.read(window)
        if (labels != IGNORE_INDEX).any():
            yield predicted.read(window), labels

"""A vector file or a label raster, as classes that can be put on any grid."""

import difflib
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import shapely
from numpy.typing import NDArray

from lit_rotinv.datasets.classes import BACKGROUND, MAX_CLASSES, ClassTable
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.label_sources import LabelSource, RasterLabels, VectorLabels
from lit_rotinv.datasets.mask_values import resolve_classes
from lit_rotinv.datasets.masks import MaskSource, count_keys
from lit_rotinv.errors import InputError
from lit_rotinv.io.digests import compute_digest, compute_file_fingerprint
from lit_rotinv.io.grid import Grid, Size, transform_geometries
from lit_rotinv.io.listing import normalize_name
from lit_rotinv.io.raster import Raster
from lit_rotinv.io.source import ImageSource
from lit_rotinv.io.vector import POLYGON_DIMENSION, Layer, is_vector_file, read_layer

log = logging.getLogger(__name__)
SCAN_SIZE = 2048

Outside = Literal["auto", "background", "unlabelled"]


@dataclass(frozen=True)
class LabelOptions:
    """See `GeoData`'s `label_field`, `outside`, `classes` and `ignore`.

    Options that are `is_inherited` from a run were chosen for other labels, so they need not apply.
    """

    label_field: str | None = None
    outside: Outside = "auto"
    table: ClassTable | None = None
    ignore: list[str | int] = field(default_factory=list)
    min_class_count: int = 2
    is_inherited: bool = False


def is_foreground_table(table: ClassTable) -> bool:
    """Return whether `table` can be one class and its background."""
    has_background = BACKGROUND in table.names or 0 in (table.values or [0])
    return len(table.names) == 1 or (len(table.names) == 2 and has_background)


class LabelFile(ABC):
    """Labels in their own CRS.

    Attributes:
        path: The file.
        table: The classes.
        is_sparse: Whether only the ground inside the geometries is labelled.
    """

    path: Path
    table: ClassTable
    is_sparse = False

    @abstractmethod
    def project(self, grid: Grid, size: Size | None = None) -> LabelSource:
        """Return the labels on `grid`, resized to `size` if that is given."""

    @abstractmethod
    def check_overlap(self, images: Sequence[ImageSource]) -> None:
        """Raise `InputError` unless the labels overlap one of `images`."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a digest of the labels."""


def open_labels(name: str | Path, options: LabelOptions) -> LabelFile:
    """Open a vector file, as `FILE` or `FILE:LAYER`, or a label raster."""
    if is_vector_file(name):
        return VectorFile(read_layer(name), options)
    if options.label_field:
        raise InputError(f"{name}: is a raster, so it has no label_field {options.label_field!r}")
    if options.outside == "background" and not options.is_inherited:
        raise InputError(
            f"{name}: is a raster, and outside applies only to polygons. To read its nodata value "
            "as a class, list that value in a class table"
        )
    return RasterFile(Raster(Path(name)), options)


class RasterFile(LabelFile):
    """A label raster. All of it is scanned once, so that no rare value is missed."""

    def __init__(self, raster: Raster, options: LabelOptions) -> None:
        self.path = raster.path
        self.mask = MaskSource(raster)
        key_counts: Counter[float] = Counter()
        for window in raster.grid.window.split(SCAN_SIZE, SCAN_SIZE):
            key_counts += count_keys(self.mask.read(window))
            summary = self.mask.summarize(key_counts)
        self.table, (lookup,) = resolve_classes(
            [summary], options.table, options.ignore, options.min_class_count
        )
        self.lookup = dict(zip(sorted(key_counts), lookup.tolist(), strict=False))

    def project(self, grid: Grid, size: Size | None = None) -> LabelSource:
        if not (grid.has_transform and self.mask.grid.has_transform):
            grid = self.mask.grid
        return RasterLabels(self.mask, grid.resize(size or grid.size), self.lookup)

    def check_overlap(self, images: Sequence[ImageSource]) -> None:
        grid = self.mask.grid
        if not grid.crs and images[0].grid.crs and not grid.find_aligned_window(images[0].grid):
            raise self.mask.make_error("has no CRS. Assign one with `gdal_edit -a_srs`")
        if (
            not (grid.has_transform and images[0].grid.has_transform)
            and grid.size != images[0].grid.size
        ):
            raise self.mask.make_error(
                f"is not georeferenced, and differs in size from {images[0].path}"
            )
        footprint = grid.compute_footprint()
        footprints = [image.grid.compute_footprint() for image in images]
        if (
            footprint
            and grid.crs
            and any(footprints)
            and not shapely.intersects(footprint, footprints).any()
        ):
            raise self.mask.make_error(
                f"does not overlap the imagery. Its bounds are {grid.format_bounds()}, and those "
                f"of {images[0].path} are {images[0].grid.format_bounds()}"
            )

    def compute_fingerprint(self) -> str:
        return compute_digest(
            *map(compute_file_fingerprint, self.mask.raster.files), str(self.lookup)
        )


class VectorFile(LabelFile):
    """Polygons and points with a class each.

    Attributes:
        class_indices: The class of each geometry; `IGNORE_INDEX` if it is unnamed or ignored.
        has_integer_labels: Whether the label field holds class values rather than names.
    """

    def __init__(self, layer: Layer, options: LabelOptions) -> None:
        self.path = layer.path
        self.layer = layer
        labels = _read_labels(layer, options.label_field)
        if unnamed := set(layer.feature_indices[[label is None for label in labels]]):
            log.warning(
                "%s: %d feature(s) have no %s, and are unlabelled.",
                self.path, len(unnamed), options.label_field,
            )  # fmt: skip
        distinct = set(labels) - {None}
        self.has_integer_labels = all(isinstance(label, int) for label in distinct)
        # A field with one value for each class, such as an id next to a name, completes the table.
        twin = _find_twin_field(layer, labels, expect_integers=not self.has_integer_labels)
        ignored = self._resolve_ignored(distinct, twin, options)
        found = sorted(label for label in distinct if str(label) not in ignored)
        if not 1 <= len(found) < MAX_CLASSES:
            raise InputError(
                f"{self.path}: the field {options.label_field!r} holds {len(found)} distinct "
                f"values, and 1 to {MAX_CLASSES - 1} classes are supported"
            )
        self.is_point = shapely.get_dimensions(layer.geometries) != POLYGON_DIMENSION
        outside = options.outside
        if outside == "auto":
            is_single = len(distinct) == 1 and not self.is_point.all()
            is_single = is_single and (not options.table or is_foreground_table(options.table))
            outside = "background" if is_single else "unlabelled"
        self.is_sparse = outside == "unlabelled"
        table = options.table or self._discover_classes(found, twin)
        self.table = table.remove_classes([name for name in table.names if name in ignored])[0]
        indices = self._match_classes(found, table, has_field=bool(options.label_field))
        self.class_indices = np.array([indices.get(x, IGNORE_INDEX) for x in labels], np.uint8)
        self.fill = IGNORE_INDEX if self.is_sparse else self._find_background()

    def _resolve_ignored(
        self, labels: set[Any], twin: dict[Any, Any], options: LabelOptions
    ) -> set[str]:
        """Return the names and the values, as text, of the classes in `options.ignore`."""
        classes = [{str(label), str(twin.get(label, label))} for label in labels]
        if table := options.table:
            pairs = zip(table.names, table.values or table.names, strict=True)
            classes += [{name, str(value)} for name, value in pairs]
        ignored = set(map(str, options.ignore))
        for entry in ignored.difference(*classes):
            is_absent_value = self.has_integer_labels and entry.removeprefix("-").isdecimal()
            if not is_absent_value and not options.is_inherited:
                raise InputError(
                    f"{self.path}: has no class {entry!r} to ignore. Its classes are "
                    + ", ".join(map(str, sorted(labels)[:MAX_CLASSES]))
                )
        return ignored.union(*(keys for keys in classes if keys & ignored))

    def _discover_classes(self, found: list[Any], twin: dict[Any, Any]) -> ClassTable:
        if self.has_integer_labels:
            names = {value: twin.get(value, str(value)) for value in found}
        else:
            numbered = [name for name in found if name != BACKGROUND]
            values = twin or {BACKGROUND: 0} | {name: i for i, name in enumerate(numbered, 1)}
            names = {values[name]: name for name in found}
        # Among other values, a 0 that has no name is the background.
        has_background = BACKGROUND in names.values() or (names.get(0) == "0" and len(names) > 1)
        if not self.is_sparse and not has_background:
            names[min(set(range(len(names) + 1)) - names.keys())] = BACKGROUND
        return ClassTable.from_values(sorted(names), [names[value] for value in sorted(names)])

    def _match_classes(
        self, found: list[Any], table: ClassTable, has_field: bool
    ) -> dict[Any, int]:
        values = table.values or list(range(len(table.names)))
        by_label: dict[Any, str] = {name: name for name in table.names}
        by_label |= dict(zip(values, table.names, strict=True))
        if not has_field and found[0] not in by_label and len(table.names) == 2:
            by_label[found[0]] = table.names[1 - self._find_background()]
        if unknown := [label for label in found if label not in by_label]:
            raise InputError(
                f"{self.path}: has the class {unknown[0]!r}, which is not one of "
                f"{', '.join(table.names)}. Check the label field, or ignore that class"
            )
        kept = self.table.names
        return {x: kept.index(by_label[x]) for x in found if by_label[x] in kept}

    def _find_background(self) -> int:
        values = self.table.values or list(range(len(self.table.names)))
        if BACKGROUND in self.table.names:
            return self.table.names.index(BACKGROUND)
        if 0 not in values:
            raise InputError(
                f"{self.path}: the ground outside the polygons needs a class named {BACKGROUND} or "
                "with the value 0. Add it to the class table, or set outside to unlabelled"
            )
        return values.index(0)

    def log_outside_rule(self, option: str) -> None:
        """Log what the ground outside the polygons is, and that `option` changes it."""
        rules = ("unlabelled", "background") if self.is_sparse else ("background", "unlabelled")
        log.info(
            "Ground outside the polygons is %s; %s %s changes that.", rules[0], option, rules[1]
        )

    def project(self, grid: Grid, size: Size | None = None) -> VectorLabels:
        indices, geometries = self.layer.project(grid)
        # A point labels the whole pixel that it lies in.
        is_point = self.is_point[indices]
        left, top = np.floor(shapely.get_coordinates(geometries[is_point])).T
        geometries[is_point] = shapely.box(left, top, left + 1, top + 1)
        resized = grid.resize(size or grid.size)
        if resized.size != grid.size:
            geometries = transform_geometries(geometries, ~resized.transform @ grid.transform)
        return VectorLabels(resized, geometries, self.class_indices[indices], self.fill)

    def check_overlap(self, images: Sequence[ImageSource]) -> None:
        features = self.layer.feature_indices
        inside: set[int] = set()
        for image in images:
            inside.update(features[self.layer.query(image.grid)].tolist())
        if not inside:
            raise self.layer.make_disjoint_error(images[0].path, images[0].grid)
        if outside_count := len(set(features.tolist())) - len(inside):
            log.warning("%s: %d feature(s) lie outside the imagery.", self.path, outside_count)

    def compute_fingerprint(self) -> str:
        coordinates = shapely.get_coordinates(self.layer.geometries)
        return compute_digest(coordinates.tobytes(), self.class_indices.tobytes(), str(self.fill))


def _read_labels(layer: Layer, label_field: str | None) -> list[Any]:
    """Return each geometry's class name or value, or None if it has neither."""
    if label_field is None:
        return [normalize_name(layer.name)] * len(layer.geometries)
    names = [name for name in layer.fields if name.lower() == label_field.lower()]
    if not names:
        matches = difflib.get_close_matches(label_field, layer.fields, 1)
        raise InputError(
            f"{layer.path}: has no field {label_field!r}. "
            + (f"Did you mean {matches[0]!r}? " if matches else "")
            + f"Its fields are {', '.join(layer.fields) or '(none)'}"
        )
    labels = _parse_column(layer.fields[label_field if label_field in names else names[0]])
    if fractional := [label for label in labels if isinstance(label, float)]:
        raise InputError(
            f"{layer.path}: the field {label_field!r} holds {fractional[0]:g}, but classes must "
            "be names or integers"
        )
    spellings: dict[str, Any] = {}
    for label in set(labels) - {None}:
        if (other := spellings.setdefault(str(label).casefold(), label)) != label:
            raise InputError(
                f"{layer.path}: the field {label_field!r} holds both {label!r} and {other!r}. "
                "Spell each class in one way"
            )
    return labels


def _parse_column(column: NDArray[Any]) -> list[Any]:
    if column.dtype.kind in "biuf":
        return [None if x != x else int(x) if x % 1 == 0 else x for x in column.tolist()]
    texts = [None if x is None else normalize_name(str(x).strip()) or None for x in column]
    if all(text is None or text.removeprefix("-").isdecimal() for text in texts):
        return [None if text is None else int(text) for text in texts]
    return texts


def _find_twin_field(layer: Layer, labels: list[Any], expect_integers: bool) -> dict[Any, Any]:
    """Return the first one-to-one map from `labels` to the names or small integers of a field."""
    classes = set(labels) - {None}
    if len(classes) < 2 or len(classes) == len(set(layer.feature_indices.tolist())):
        return {}
    for column in layer.fields.values():
        pairs = {p for p in zip(labels, _parse_column(column), strict=True) if p[0] is not None}
        twins = {twin for _, twin in pairs}
        is_valid = all(
            isinstance(x, int) and 0 <= x < IGNORE_INDEX if expect_integers else isinstance(x, str)
            for x in twins
        )
        if is_valid and len(pairs) == len(twins) == len(classes):
            return dict(pairs)
    return {}

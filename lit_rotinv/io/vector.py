"""Reading and writing vector files with pyogrio."""

import logging
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Geometries, Grid, format_bounds

log = logging.getLogger(__name__)
# Other formats, such as OGR's VRT, can name network resources.
VECTOR_SUFFIXES = {".fgb", ".geojson", ".geojsonl", ".gpkg", ".json", ".shp", ".zip"}
GENERATOR = "lit-rotinv"
POLYGON_DIMENSION = 2
LINE_DIMENSION = 1


def split_layer_name(name: str | Path) -> tuple[Path, str | None]:
    """Split `FILE:LAYER` into the path and the layer, which is None for a plain file name."""
    path, _, layer = str(name).rpartition(":")
    if Path(path).suffix.lower() in VECTOR_SUFFIXES and not Path(name).exists():
        return Path(path).expanduser(), layer
    return Path(name).expanduser(), None


def is_vector_file(name: str | Path) -> bool:
    """Return whether `name` has the suffix of a vector format."""
    return split_layer_name(name)[0].suffix.lower() in VECTOR_SUFFIXES


@dataclass(frozen=True)
class Layer:
    """Valid single-part polygons and points.

    Attributes:
        path: The file.
        name: The layer that the user named, or else the file's stem.
        crs: The coordinate reference system.
        geometries: One polygon or point for each part of each feature.
        feature_indices: The feature that each geometry belongs to.
        fields: The attribute columns, with a row for each geometry.
    """

    path: Path
    name: str
    crs: CRS
    geometries: Geometries
    feature_indices: NDArray[np.intp]
    fields: dict[str, NDArray[Any]]

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.geometries)

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """Return the layer of the geometries where `mask` is True."""
        fields = {name: column[mask] for name, column in self.fields.items()}
        geometries = self.geometries[mask]
        return replace(
            self, geometries=geometries, feature_indices=self.feature_indices[mask], fields=fields
        )

    def query(self, grid: Grid) -> NDArray[np.intp]:
        """Return the indices of the geometries that intersect `grid`, in ascending order."""
        try:
            outlines = self._compute_outlines(grid)
        except InputError:
            return np.empty(0, np.intp)
        return np.unique(self._tree.query(outlines, "intersects")[1])

    def _compute_outlines(self, grid: Grid) -> list[shapely.Polygon]:
        outline = grid.from_pixels(grid.window.box, self.crs)
        if not (self.crs.is_geographic and grid.crs and grid.crs.is_projected):
            return [outline]
        # A grid across the antimeridian has features at both ends of the longitude range.
        points = shapely.get_coordinates(outline)
        points[:, 0] = np.unwrap(points[:, 0], period=360)
        if abs(points[0, 0] - points[-1, 0]) > 180:
            # The outline encloses a pole.
            latitudes = [*points[:, 1], np.copysign(90, points[0, 1])]
            return [shapely.box(-360, min(latitudes), 360, max(latitudes))]
        return [shapely.Polygon(points + np.array([shift, 0])) for shift in (0, -360, 360)]

    def project(self, grid: Grid) -> tuple[NDArray[np.intp], Geometries]:
        """Return the indices and pixel coordinates of the geometries that intersect `grid`."""
        indices = self.query(grid)
        geometries = self.geometries[indices]
        if len(indices) and self.crs != grid.crs:
            geometries = shapely.segmentize(geometries, self._compute_outlines(grid)[0].length / 64)
        geometries = grid.to_pixels(geometries, self.crs)
        # Reprojection can make a ring cross itself.
        is_invalid = ~shapely.is_valid(geometries)
        geometries[is_invalid] = repair_geometries(geometries[is_invalid])
        return indices, geometries

    def make_disjoint_error(self, image_path: Path, grid: Grid) -> InputError:
        """Return the error for a layer that has no geometry on the imagery."""
        bounds = format_bounds(shapely.total_bounds(self.geometries), self.crs)
        return InputError(
            f"{self.path}: no feature overlaps the imagery. Its bounds are {bounds}, and those of "
            f"{image_path} are {grid.format_bounds()}. Check the CRS of both"
        )


def repair_geometries(geometries: Geometries) -> Geometries:
    """Return valid geometries. A polygon without area becomes empty."""
    return shapely.make_valid(geometries, method="structure", keep_collapsed=False)


def split_parts(geometries: Geometries) -> tuple[Geometries, NDArray[np.intp]]:
    """Return the single-part geometries in order, and the index that each one came from."""
    indices = np.flatnonzero(~shapely.is_missing(geometries))
    parts = geometries[indices]
    # `get_parts` copies, so it gets only collections, which can be nested.
    while (is_collection := shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        members, owners = shapely.get_parts(parts[is_collection], return_index=True)
        parts = np.concatenate([parts[~is_collection], members])
        indices = np.concatenate([indices[~is_collection], indices[is_collection][owners]])
    order = np.argsort(indices, kind="stable")
    return parts[order], indices[order]


def read_layer(name: str | Path) -> Layer:
    """Read `FILE` or `FILE:LAYER`. Repaired and discarded features are counted in the log.

    Raises:
        InputError: The file is unreadable, has no CRS, or has no polygon or point.
    """
    path, layer_name = split_layer_name(name)
    metadata, wkb, columns = _read_features(path, layer_name)
    if not metadata["crs"] or "undefined" in metadata["crs"].lower():
        raise InputError(
            f"{path}: has no CRS. Assign one in QGIS or with `ogr2ogr -a_srs`; a Shapefile needs "
            "its .prj file"
        )
    crs = CRS.from_user_input(metadata["crs"])
    features = shapely.from_wkb(wkb, on_invalid="fix")
    is_invalid = ~shapely.is_valid(features) & ~shapely.is_missing(features)
    features[is_invalid] = repair_geometries(features[is_invalid])
    parts, indices = split_parts(features)
    is_line = shapely.get_dimensions(parts) == LINE_DIMENSION
    is_kept = ~is_line & ~shapely.is_empty(parts)
    line_count = len(set(indices[is_line]) - set(indices[is_kept]))
    counts = {
        "invalid and were repaired": int(is_invalid.sum()),
        "lines and are left out": line_count,
        "empty and are left out": len(features) - len(set(indices[is_kept])) - line_count,
    }
    for description, count in counts.items():
        if count:
            log.warning("%s: %d of %d features are %s.", path, count, len(features), description)
    if not is_kept.any():
        hint = ". Buffer lines to their width first" if line_count else ""
        raise InputError(f"{path}: holds no polygon or point{hint}")
    bounds = shapely.total_bounds(parts[is_kept])
    if crs.is_geographic and (np.abs(bounds) > (360, 90, 360, 90)).any():
        raise InputError(
            f"{path}: its bounds {format_bounds(bounds, crs)} are not longitude and latitude, so "
            "its CRS is missing or wrong. Assign it in QGIS or with `ogr2ogr -a_srs`"
        )
    fields = {
        field: column[indices[is_kept]]
        for field, column in zip(metadata["fields"], columns, strict=True)
    }
    return Layer(path, layer_name or path.stem, crs, parts[is_kept], indices[is_kept], fields)


def _read_features(path: Path, layer_name: str | None) -> tuple[Any, Any, Any]:
    import pyogrio  # Loads a second GDAL, which most commands do not need.
    from pyogrio.errors import DataLayerError, DataSourceError

    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with path.open("rb") as file:
        is_xml = file.read(1024).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")
    if is_xml or not is_vector_file(path):
        raise InputError(f"{path}: not a GeoJSON, GeoPackage, Shapefile or FlatGeobuf file")
    try:
        with warnings.catch_warnings(action="ignore"):
            # QGIS stores styles as a layer without geometry.
            names = [name for name, kind in pyogrio.list_layers(path) if kind]
            if layer_name not in names and (layer_name or len(names) != 1):
                raise InputError(
                    f"{path}: has the layers {', '.join(names) or '(none)'}. Select one as "
                    f"{path.name}:LAYER"
                )
            metadata, _, wkb, columns = pyogrio.raw.read(
                path, layer_name or names[0], force_2d=True
            )
    except (DataSourceError, DataLayerError, UnicodeError) as error:
        raise InputError(f"{path}: not a readable vector file ({error})") from error
    return metadata, wkb, columns


def write_polygons(
    path: Path, layer_name: str, polygons: Geometries, crs: CRS | None, fields: dict[str, Any]
) -> None:
    """Append `polygons` and their `fields` to a GeoPackage layer, which is created if missing."""
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        with warnings.catch_warnings(action="ignore"):
            pyogrio.raw.write(
                str(path), shapely.to_wkb(polygons), list(fields.values()), list(fields),
                layer=layer_name, driver="GPKG", geometry_type="Polygon", append=path.exists(),
                crs=crs.to_wkt() if crs else None, dataset_metadata={"generator": GENERATOR},
            )  # fmt: skip
    except (DataSourceError, DataLayerError) as error:
        raise OSError(f"{path}: could not be written ({error})") from error


def is_generated_vector_file(path: Path) -> bool:
    """Return whether `write_polygons` created `path`."""
    import pyogrio

    try:
        metadata = pyogrio.read_info(path, layer=0)["dataset_metadata"] or {}
    except pyogrio.errors.DataSourceError:
        return False
    return metadata.get("generator") == GENERATOR and len(pyogrio.list_layers(path)) == 1

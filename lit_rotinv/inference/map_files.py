"""The files of one map, and the rules for replacing them."""

from dataclasses import dataclass
from pathlib import Path

import rasterio
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from lit_rotinv.errors import InputError
from lit_rotinv.inference.map_format import parse_class_tags
from lit_rotinv.io.drivers import GDAL_OPTIONS
from lit_rotinv.io.vector import is_generated_vector_file

# GDAL and QGIS write these next to a raster, and would apply them to its replacement.
SIDECAR_SUFFIXES = (".ovr", ".aux.xml", ".msk", ".ovr.aux.xml")
DIGEST_TAG = "rotinv_digest"


@dataclass(frozen=True)
class MapOptions:
    """The optional results of `predict`."""

    confidence: bool = False
    probabilities: bool = False
    polygons: bool = False
    sieve: int | None = None


@dataclass(frozen=True)
class MapFiles:
    """The paths of the results for one image.

    Attributes:
        stem: The output path without a suffix.
        suffix: .tif or .png.
        options: The requested results.
        has_areas: Whether the image has ground units.
    """

    stem: Path
    suffix: str
    options: MapOptions
    has_areas: bool

    def get_path(self, kind: str) -> Path:
        """Return the path of the `map`, or of one of its companions."""
        return self.stem.with_name(self.stem.name + self._endings[kind])

    @property
    def _endings(self) -> dict[str, str]:
        return {
            "preview": ".preview.jpg",
            "areas": ".areas.csv",
            "confidence": f".confidence{self.suffix}",
            "probabilities": ".probabilities.tif",
            "polygons": ".gpkg",
            "map": self.suffix,
        }

    def list_requested(self) -> dict[str, Path]:
        """Return the paths to write by kind. The map is last, and marks the result as complete."""
        is_requested = vars(self.options) | {"preview": True, "areas": self.has_areas, "map": True}
        return {kind: self.get_path(kind) for kind in self._endings if is_requested[kind]}

    def list_existing(self) -> list[Path]:
        """Return the existing files that have the name of the map or of any companion."""
        return [path for path in map(self.get_path, self._endings) if path.exists()]

    def _read_tags(self) -> dict[str, str]:
        # The sidecar files of an old map may be invalid, and hold none of its tags.
        try:
            with (
                rasterio.Env(**GDAL_OPTIONS | {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}),
                DatasetReader(str(self.get_path("map").absolute()), ["GTiff", "PNG"]) as dataset,
            ):
                return dict(dataset.tags())
        except RasterioError:
            return {}

    def is_current(self, digest: str) -> bool:
        """Return whether all results exist, and were made from the inputs that have `digest`."""
        is_complete = all(path.exists() for path in self.list_requested().values())
        return is_complete and self._read_tags().get(DIGEST_TAG) == digest

    def check_overwrite(self, overwrite: bool) -> None:
        """Raise `InputError` if a result exists, unless `predict` wrote it and may `overwrite`."""
        for kind, path in reversed(self.list_requested().items()):
            if not path.exists():
                continue
            is_foreign = (kind == "map" and not parse_class_tags(self._read_tags())) or (
                kind == "polygons" and not is_generated_vector_file(path)
            )
            if is_foreign:
                raise InputError(
                    f"{path}: exists already, and is not a result of predict; choose another --out"
                )
            if not overwrite:
                raise InputError(
                    f"{path}: exists already; choose another --out, or pass --overwrite"
                )

    def remove_previous(self) -> None:
        """Remove an earlier map of this name with its companions and sidecar files."""
        if not self.get_path("map").exists():
            return
        for kind in reversed(self._endings):
            path = self.get_path(kind)
            if kind != "polygons" or (path.exists() and is_generated_vector_file(path)):
                for suffix in ("", *SIDECAR_SUFFIXES):
                    path.with_name(path.name + suffix).unlink(missing_ok=True)

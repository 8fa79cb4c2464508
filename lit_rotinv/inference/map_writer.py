"""Writing a class map and its companions, window by window."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.features
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import RasterioError

from lit_rotinv.inference.areas import AreaCalculator
from lit_rotinv.inference.map_files import DIGEST_TAG, MapFiles
from lit_rotinv.inference.map_format import NODATA_PERCENT, MapFormat, encode_classes
from lit_rotinv.inference.parts import Part
from lit_rotinv.inference.polygons import write_map_polygons
from lit_rotinv.inference.preview import Thumbnail, render_preview
from lit_rotinv.inference.scenes import Strip
from lit_rotinv.io.atomic import write_bytes
from lit_rotinv.io.drivers import GDAL_OPTIONS
from lit_rotinv.io.grid import Grid, Window
from lit_rotinv.io.text import format_csv

BLOCK_SIZE = 256
CHUNK_SIZE = 1024
SIEVE_CHUNK_SIZE = 4096


def get_part_window(grid: Grid, part: Part) -> Window:
    """Return the rows of `grid` that `part` covers."""
    top, bottom = (grid.height * index // part.count for index in (part.index, part.index + 1))
    return Window(top, 0, bottom - top, grid.width)


@dataclass(frozen=True)
class MapWriter:
    """Writes the results for one image. None of them appears unless all are complete.

    Attributes:
        files: The output paths.
        grid: The map's grid.
        map_format: Its classes.
        part: The rows that this process writes.
        gcps: The source's ground control points and their CRS, if it has no transform.
        rpcs: The source's rational polynomial coefficients.
    """

    files: MapFiles
    grid: Grid
    map_format: MapFormat
    part: Part
    gcps: Any = ([], None)
    rpcs: Any = None

    def write(self, strips: Iterable[Strip], imagery: Thumbnail) -> list[Path]:
        """Write this part. If it is the last one, also write the results and return their paths."""
        written: list[Path] = []

        def merge(directories: list[Path]) -> None:
            written.extend(self._publish(self._merge_parts(directories), directories))

        with self._translate_errors(), self.part.open(merge) as directory, ExitStack() as stack:
            layers = {
                kind: stack.enter_context(self._create(directory / f"{kind}.tif", **profile))
                for kind, profile in self._list_layers().items()
            }
            for window, probabilities in strips:
                numbers, percent = encode_classes(probabilities)
                arrays = {"numbers": numbers[None], "confidence": percent[None]}
                for kind, layer in layers.items():
                    array = arrays[kind] if kind in arrays else probabilities.cpu().numpy()
                    layer.write(array, window=window.to_ranges())
            np.save(directory / "imagery.npy", imagery.pixels)
        return written

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            # Without PAM, GDAL writes no .aux.xml next to a PNG.
            with rasterio.Env(**GDAL_OPTIONS, GDAL_PAM_ENABLED=False):
                yield
        except (RasterioError, CPLE_BaseError) as error:
            path = self.files.get_path("map")
            raise OSError(f"{path}: could not be written; is the disk full? ({error})") from error

    def _list_layers(self) -> dict[str, dict[str, Any]]:
        layers: dict[str, dict[str, Any]] = {"numbers": {"dtype": "uint8"}}
        if self.files.options.confidence:
            layers["confidence"] = {"dtype": "uint8", "nodata": NODATA_PERCENT}
        if self.files.options.probabilities:
            count = len(self.map_format.names)
            layers["probabilities"] = {"dtype": "float32", "nodata": np.nan, "count": count}
        return layers

    def _create(self, path: Path, dtype: str, count: int = 1, nodata: Any = None) -> Any:
        georeferencing: dict[str, Any] = {"crs": self.grid.crs, "rpcs": self.rpcs}
        if self.gcps[0]:
            georeferencing |= {"gcps": self.gcps[0], "crs": self.gcps[1] or CRS()}
        elif self.grid.has_transform:
            georeferencing["transform"] = self.grid.transform
        return rasterio.open(
            path, "w", "GTiff", self.grid.width, self.grid.height, count, dtype=dtype,
            nodata=nodata, tiled=True, blockxsize=BLOCK_SIZE, blockysize=BLOCK_SIZE,
            compress="packbits" if count == 1 else None, interleave="band", bigtiff="if_safer",
            **georeferencing,
        )  # fmt: skip

    def _merge_parts(self, directories: list[Path]) -> Path:
        for index, directory in enumerate(directories[1:], 1):
            rows = get_part_window(self.grid, Part(directory, "", index, len(directories)))
            for kind in self._list_layers():
                with (
                    rasterio.open(directory / f"{kind}.tif") as source,
                    rasterio.open(directories[0] / f"{kind}.tif", "r+") as target,
                ):
                    for window in rows.split(CHUNK_SIZE, CHUNK_SIZE):
                        ranges = window.to_ranges()
                        target.write(source.read(window=ranges), window=ranges)
        return directories[0]

    def _publish(self, directory: Path, parts: list[Path]) -> list[Path]:
        requested = self.files.list_requested()
        staged = {
            kind: directory / f"final-{kind}{path.suffix}" for kind, path in requested.items()
        }
        numbers_path = self._sieve(directory / "numbers.tif")
        with rasterio.open(numbers_path) as numbers:
            thumbnail, areas = self._write_values(numbers, directory / "map.tif")
            if "polygons" in staged:
                write_map_polygons(numbers, self.grid, self.map_format, staged["polygons"])
        if "areas" in staged:
            write_bytes(staged["areas"], format_csv(areas))
        imagery = np.fmax.reduce([np.load(part / "imagery.npy") for part in parts])
        if imagery.shape[1:] != thumbnail.shape:
            rows, columns = (
                np.arange(new) * old // new
                for old, new in zip(thumbnail.shape, imagery.shape[1:], strict=True)
            )
            thumbnail = thumbnail[np.ix_(rows, columns)]
        write_bytes(staged["preview"], render_preview(imagery, thumbnail, self.map_format))
        if "probabilities" in staged:
            with rasterio.open(directory / "probabilities.tif", "r+") as probabilities:
                probabilities.descriptions = self.map_format.names
        for kind in staged.keys() & {"map", "confidence", "probabilities"}:
            _convert(
                directory / f"{kind}.tif", staged[kind], "mode" if kind == "map" else "average"
            )
        self.files.remove_previous()
        for kind, path in requested.items():
            staged[kind].replace(path)
        return list(requested.values())

    def _sieve(self, path: Path) -> Path:
        size = self.files.options.sieve
        if not size:
            return path
        sieved_path = path.with_stem("sieved")
        with rasterio.open(path) as source, self._create(sieved_path, "uint8") as target:
            for window in self.grid.window.split(SIEVE_CHUNK_SIZE, SIEVE_CHUNK_SIZE):
                # A region that reaches beyond a margin of `size` pixels is too large to remove.
                padded = window.expand(min(size, SIEVE_CHUNK_SIZE // 2)).intersect(self.grid.window)
                numbers = source.read(1, window=padded.to_ranges())
                numbers = rasterio.features.sieve(numbers, min(size, padded.area), mask=numbers > 0)
                target.write(
                    numbers[window.relative_to(padded).slices], 1, window=window.to_ranges()
                )
        return sieved_path

    def _write_values(self, numbers: Any, path: Path) -> tuple[Any, list[list[Any]]]:
        """Write the map's values. Return the thumbnail of `numbers`, and the table of areas."""
        map_format = self.map_format
        thumbnail = Thumbnail(self.grid.size, 1)
        calculator = AreaCalculator(self.grid) if self.files.has_areas else None
        counts = np.zeros(256, np.int64)
        areas = np.zeros(256)
        with self._create(path, map_format.dtype, nodata=map_format.nodata) as target:
            if colormap := map_format.colormap:
                target.write_colormap(1, colormap)
            target.update_tags(**map_format.tags, **{DIGEST_TAG: self.part.digest})
            for window in self.grid.window.split(CHUNK_SIZE, CHUNK_SIZE):
                chunk = numbers.read(1, window=window.to_ranges())
                target.write(map_format.lookup[chunk], 1, window=window.to_ranges())
                thumbnail.add(window, chunk[None])
                if calculator:
                    counts += np.bincount(chunk.ravel(), minlength=256)
                    areas += calculator.sum_class_areas(chunk, window)
        total = areas[1:].sum() or 1
        rows = [
            [name, value, int(count), round(float(area), 4), round(float(area / total), 6)]
            for name, value, count, area in zip(
                map_format.names, map_format.values, counts[1:], areas[1:], strict=False
            )
        ]
        return thumbnail.pixels[0], [["class", "value", "pixels", "area_m2", "fraction"], *rows]


def _convert(source: Path, target: Path, resampling: str) -> None:
    """Copy a GeoTIFF to a PNG or a Cloud-Optimized GeoTIFF."""
    if target.suffix == ".png":
        rasterio.shutil.copy(source, target, driver="PNG", WRITE_METADATA_AS_TEXT="YES")
    else:
        rasterio.shutil.copy(
            source, target, driver="COG", compress="deflate", level=3, bigtiff="if_safer",
            overview_resampling=resampling, num_threads="all_cpus",
        )  # fmt: skip
    # GDAL does not raise an error if the disk fills while it closes a file.
    with rasterio.open(target) as written:
        written.checksum(written.count)

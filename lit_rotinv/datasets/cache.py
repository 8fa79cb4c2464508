"""Image and mask pairs, decoded once into arrays on disk that training maps into memory."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs
import torch
from filelock import FileLock
from numpy.typing import NDArray
from rasterio.enums import Resampling

from lit_rotinv.datasets.classes import MaskValue
from lit_rotinv.datasets.identity import Identity, IdentityReader
from lit_rotinv.datasets.image_sources import WarpedSource
from lit_rotinv.datasets.info import compute_band_sums, compute_low_percentiles, merge_band_sums
from lit_rotinv.datasets.label_sources import Labels, LabelSource, Scene
from lit_rotinv.datasets.masks import MaskSource, MaskSummary, count_keys, map_keys
from lit_rotinv.io.atomic import atomic_path, write_json
from lit_rotinv.io.digests import compute_digest, compute_file_digest, get_file_stamp
from lit_rotinv.io.grid import Grid, Size, Window
from lit_rotinv.io.orientation import get_upright_size
from lit_rotinv.io.raster import Raster
from lit_rotinv.io.source import ImageSource, Pixels
from lit_rotinv.io.strips import resize_strips

VERSION = 3
CACHE_DIRECTORY = platformdirs.user_cache_path("lit-rotinv")
# A cached mask pixel is the index of its value in the `MaskSummary`, or this at image nodata.
NODATA_INDEX = 255
# These types are cached as they are, and any other as float32.
CACHED_DTYPES = ("uint8", "uint16", "int16")
# Evaluation holds a whole scene in memory.
MAX_SCENE_PIXELS = 150_000_000
ARRAY_NAMES = ("image.npy", "mask.npy")

MaskOrientation = Literal["upright", "stored"]


@dataclass(frozen=True)
class MaskOptions:
    """How a mask is decoded: see `MaskFolder`'s `mask_threshold` and `mask_orientation`."""

    threshold: int | None = None
    orientation: MaskOrientation | None = None


@dataclass(frozen=True)
class CachedPair:
    """A decoded pair, with the digests of its two files and the statistics of its image."""

    directory: Path
    # Changes when the arrays are rewritten, so that a map of the previous ones is not reused.
    array_stamp: str
    grid: Grid
    file_digests: list[str]
    identity: Identity
    band_sums: list[list[float]]
    low_percentiles: list[float]
    mask: MaskSummary

    def open(self, lookup: Labels) -> Scene:
        """Return the pair as sources. `lookup` maps value indices to class indices."""
        return Scene(_CachedImage(self), _CachedMask(self, lookup))

    def map_arrays(self) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """Return the image (height, width, bands) and the mask, mapped from disk."""
        return _map_arrays(self.directory, self.array_stamp)


class _CachedImage(ImageSource):
    def __init__(self, pair: CachedPair) -> None:
        super().__init__(pair.mask.path, pair.grid, len(pair.low_percentiles))
        self.pair = pair
        self.has_nodata = sum(pair.mask.counts) < pair.grid.window.area

    def read_inside(self, window: Window) -> Pixels:
        image, mask = self.pair.map_arrays()
        pixels = image[window.slices[1:]].astype(np.float32)
        if self.has_nodata:
            pixels[mask[window.slices] == NODATA_INDEX] = np.nan
        return pixels.transpose(2, 0, 1)


class _CachedMask(LabelSource):
    def __init__(self, pair: CachedPair, lookup: Labels) -> None:
        super().__init__(pair.grid)
        self.pair = pair
        self.lookup = lookup

    def read_inside(self, window: Window) -> Labels:
        return self.lookup[self.pair.map_arrays()[1][window.slices]]


@lru_cache(maxsize=8192)
def _map_arrays(directory: Path, _stamp: str) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Mapping costs more than a crop, so maps are cached. Those of torch keep no file open."""
    arrays = []
    for path in (directory / name for name in ARRAY_NAMES):
        header = np.load(path, "r")
        raw = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
        arrays.append(np.ndarray(header.shape, header.dtype, raw.numpy(), header.offset))
    return arrays[0], arrays[1]


def load_cached_pair(
    image: Raster, mask_path: Path, size: Size, options: MaskOptions, cache_directory: Path
) -> CachedPair:
    """Return the pair resized to `size`. It is decoded if it is new, changed or truncated."""
    mask = Raster(mask_path)
    # The effect of the read options, so that `test` finds the entries that `fit` wrote.
    decoding = (image.bands, image.options.nodata, image.scales.tolist(), image.offsets.tolist())
    settings = repr((VERSION, decoding, size, options))
    directory = cache_directory / compute_digest(
        settings, str(image.path.resolve()), str(mask_path.resolve())
    )
    stamps = [get_file_stamp(path) for path in (*image.files, *mask.files)]
    index_path = directory / "scene.json"
    directory.mkdir(parents=True, exist_ok=True)

    def get_state() -> list[Any]:
        return [*stamps, *((directory / name).stat().st_size for name in ARRAY_NAMES)]

    with FileLock(directory / "lock"):
        entry = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(index_path.read_text())
            entry = stored if stored["state"] == get_state() else None
        if entry is None:
            index_path.unlink(missing_ok=True)
            entry = _decode_pair(image, _align_mask(image, mask, options), size, directory)
            write_json(index_path, entry | {"state": get_state()})
    values = [
        MaskValue(value, tuple(rgb) if rgb else None) for value, rgb in entry["mask"]["values"]
    ]
    content, orbit, thumbnail = entry["identity"]
    return CachedPair(
        directory,
        get_file_stamp(index_path),
        Grid(*size),
        entry["file_digests"],
        Identity(content, orbit, np.array(thumbnail, np.float32)),
        entry["band_sums"],
        entry["low_percentiles"],
        MaskSummary(**entry["mask"] | {"path": mask_path, "values": values}),
    )


def _align_mask(
    image: Raster, mask: Raster, options: MaskOptions
) -> tuple[MaskSource, ImageSource]:
    """Return the mask, and its keys on the image's grid."""
    if image.orientation != 1 and mask.orientation == 1:
        stored_size = get_upright_size(image.grid.size, image.orientation)
        if options.orientation is None and stored_size == image.grid.size:
            raise mask.make_error(
                f"has no EXIF orientation, but {image.path.name} has orientation "
                f"{image.orientation}. Pass --data.mask_orientation upright if the mask was drawn "
                "on the image as a viewer shows it, or stored if on its unrotated pixels"
            )
        is_stored = mask.grid.size == stored_size != image.grid.size
        if options.orientation == "stored" or (options.orientation is None and is_stored):
            mask = mask.with_orientation(image.orientation)
    source = MaskSource(mask, options.threshold)
    if not (image.grid.has_transform and mask.grid.has_transform):
        if mask.grid.size != image.grid.size:
            raise mask.make_error(
                f"is {mask.grid.width}×{mask.grid.height} pixels, but its image is "
                f"{image.grid.width}×{image.grid.height}"
            )
        return source, source
    if image.grid.find_aligned_window(mask.grid, tolerance=1) == image.grid.window:
        return source, source
    outline = image.grid.compute_outline(mask.grid)
    overlap = outline.intersection(image.grid.window.box).area
    if overlap < 0.5 * max(outline.area, image.grid.window.area):
        raise mask.make_error(
            f"its bounds {mask.grid.format_bounds()} cover other ground than those of "
            f"{image.path.name}, {image.grid.format_bounds()}"
        )
    return source, WarpedSource(source, image.grid, Resampling.nearest)


def _compute_raster_digest(raster: Raster) -> str:
    # The pixels of a VRT are in other files. Sidecars are excluded, as GIS viewers rewrite them.
    if raster.path.suffix.lower() == ".vrt":
        return compute_digest(*map(compute_file_digest, raster.files))
    return compute_file_digest(raster.path)[:16]


def _decode_pair(
    image: Raster, aligned_mask: tuple[MaskSource, ImageSource], size: Size, directory: Path
) -> dict[str, Any]:
    mask, keys_source = aligned_mask
    if max(size[0] * size[1], image.grid.window.area // 4) > MAX_SCENE_PIXELS:
        raise image.make_error(
            f"exceeds the limit of {MAX_SCENE_PIXELS:,} pixels for a pair; use the geo preset"
        )
    keys = keys_source.read()[0]
    for axis, (input_length, length) in enumerate(zip(image.grid.size, size, strict=True)):
        if input_length != length:
            keys = keys.take((2 * np.arange(length) + 1) * input_length // (2 * length), axis)
    key_counts = count_keys(keys)
    summary = mask.summarize(key_counts)
    indices = map_keys(keys, {key: i for i, key in enumerate(sorted(key_counts))}, NODATA_INDEX)
    is_exact = image.dtype in CACHED_DTYPES and not image.is_scaled
    pixels = np.empty((*size, image.band_count), image.dtype if is_exact else "float32")
    reader = IdentityReader(image, read_whole=image.orientation != 1)
    sums = []
    percentiles = []
    top = 0
    for strip in resize_strips(reader, image.grid.size, size):
        rows = slice(top, top := top + strip.shape[1])
        sums.append(compute_band_sums(strip))
        percentiles.append(compute_low_percentiles(strip[..., ::7]))
        indices[rows][strip[0].isnan().numpy()] = NODATA_INDEX
        pixels[rows] = (strip.nan_to_num().round() if is_exact else strip).permute(1, 2, 0).numpy()
    for name, array in zip(ARRAY_NAMES, (pixels, indices), strict=True):
        with atomic_path(directory / name) as temporary_path:
            np.save(temporary_path, array)
    counts = torch.from_numpy(indices).flatten().bincount(minlength=256)[: len(summary.values)]
    identity = reader.get_identity()
    return {
        "file_digests": [_compute_raster_digest(raster) for raster in (image, mask.raster)],
        "identity": [identity.content, identity.orbit, identity.thumbnail.tolist()],
        "band_sums": merge_band_sums(sums).tolist(),
        "low_percentiles": torch.stack(percentiles).nanmedian(0).values.tolist(),
        "mask": asdict(summary) | {"path": None, "counts": counts.tolist()},
    }

"""A classifier's results: a table for images, and a map of patches for a large raster."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lit_rotinv.datasets.image_sources import FileSource, ResizedSource
from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.datasets.label_sources import Region
from lit_rotinv.datasets.resolution import MAX_UPSAMPLING, compute_footprint_ratio
from lit_rotinv.inference.engine import Engine
from lit_rotinv.inference.parts import Part
from lit_rotinv.inference.scenes import Strip
from lit_rotinv.io.atomic import write_bytes
from lit_rotinv.io.grid import Size, Window, scale_size
from lit_rotinv.io.source import ImageSource
from lit_rotinv.io.text import format_csv

TABLE_HEADER = ("file", "class", "confidence")


def compute_patch_counts(source: FileSource, info: DataInfo, any_scale: bool) -> Size | None:
    """Return the rows and columns of patches of a georeferenced raster that holds several."""
    ratio = None if any_scale else compute_footprint_ratio(source, info)
    extent = source.grid.window.area**0.5
    if ratio is None and info.source_size and not (any_scale and info.pixel_size):
        ratio = extent / info.source_size
    if ratio is None or ratio <= MAX_UPSAMPLING or not source.grid.has_transform:
        return None
    counts = scale_size(source.grid.size, ratio / extent)
    # Patches of too few pixels mean that the raster is too coarse, which the caller reports.
    has_detail = extent / ratio * MAX_UPSAMPLING >= min(info.source_size or 0, info.image_size or 0)
    return counts if has_detail else None


def classify_patches(
    engine: Engine,
    source: ImageSource,
    counts: Size,
    info: DataInfo,
    rows: Window,
    aoi: Region | None,
) -> Iterator[Strip]:
    """Yield the probabilities of each row of patches. The patches cover `source` exactly."""
    size = info.image_size or 1
    resized = ResizedSource(source, (counts[0] * size, counts[1] * size))

    def read_patches() -> Iterator[tuple[None, Tensor]]:
        for row in range(rows.top, rows.bottom):
            strip = torch.from_numpy(resized.read(Window(row * size, 0, size, counts[1] * size)))
            for patch in strip.split(size, 2):
                is_mostly_nodata = patch[0].isnan().float().mean() > 0.5
                yield None, torch.full_like(patch, torch.nan) if is_mostly_nodata else patch

    outputs = engine.map(read_patches())
    for window in rows.split(1, counts[1]):
        patches = [next(outputs)[1].flatten().expand(len(info.classes)) for _ in range(counts[1])]
        probabilities = torch.stack(patches, 1)[:, None].cpu()
        if aoi:
            probabilities[:, torch.from_numpy(~aoi.contains(window))] = torch.nan
        yield window, probabilities


def write_table(path: Path, rows: Sequence[tuple[int, str, str, float]], part: Part) -> list[Path]:
    """Write this process's rows of (input index, file, class, confidence), and merge if last."""
    written = []

    def merge(directories: list[Path]) -> None:
        merged = sorted(
            row for d in directories for row in json.loads((d / "rows.json").read_text())
        )
        if merged:
            write_bytes(path, format_csv([TABLE_HEADER, *(row[1:] for row in merged)]))
            written.append(path)

    with part.open(merge) as directory:
        (directory / "rows.json").write_text(json.dumps(rows))
    return written

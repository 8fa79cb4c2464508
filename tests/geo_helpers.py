"""Generated rasters and vector files on one UTM grid of 1 m pixels."""

from pathlib import Path

import numpy as np
import pyogrio
import shapely
import torch
from helpers import write_tiff
from pyproj import Transformer
from torch import nn

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.models.checkpoint import NormalizedModel

UTM = "EPSG:32633"
EAST = 5e5
NORTH = 6e6


def make_box(left, top, right, bottom):
    """A rectangle in UTM, from pixel coordinates."""
    return shapely.box(EAST + left, NORTH - bottom, EAST + right, NORTH - top)


def make_point(column, row):
    return shapely.Point(EAST + column, NORTH - row)


def write_vector(path, geometries, crs=UTM, layer=None, **fields):
    """Write UTM `geometries` in `crs`, through pyproj."""
    geometries = np.array(geometries, object)
    if crs not in (UTM, None):
        transformer = Transformer.from_crs(UTM, crs, always_xy=True)
        geometries = shapely.transform(geometries, transformer.transform, interleaved=False)
    columns = [np.array(x, object if isinstance(x[0], str) else None) for x in fields.values()]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyogrio.raw.write(
        str(path), shapely.to_wkb(geometries), columns, list(fields), layer=layer, crs=crs,
        geometry_type="Unknown",
    )  # fmt: skip
    return Path(path)


def write_geotiff(path, bands, top=0, left=0, pixel_size=1, **options):
    return write_tiff(path, bands, pixel_size, origin=(EAST + left, NORTH - top), **options)


def make_blocks(size, num_classes=3, block_size=8, seed=0):
    """Random (height, width) class indices that are constant in blocks."""
    shape = [-(-length // block_size) for length in size]
    blocks = np.random.default_rng(seed).integers(num_classes, size=shape, dtype=np.uint8)
    return blocks.repeat(block_size, 0).repeat(block_size, 1)[: size[0], : size[1]]


def make_image(labels):
    """A one-band image from which `make_model` recovers `labels`."""
    return (10 * labels[None] + 10).astype(np.uint8)


def make_model(num_classes=3, kernel_size=1, **fields):
    """A segmenter whose class is the nearest (value - 10) / 10, of the mean in a square kernel."""
    network = nn.Conv2d(1, num_classes, kernel_size, padding="same")
    centers = 10.0 * torch.arange(1, num_classes + 1)
    network.weight.data[:] = centers[:, None, None, None] / kernel_size**2 / 20
    network.bias.data[:] = -(centers**2) / 40
    defaults = {"crop_size": 32, "normalize": False, "value_range": [10, 10 * num_classes]}
    info = DataInfo(
        "blocks", "segmentation", [f"class {i}" for i in range(num_classes)], [1] * num_classes,
        [20.0], [10.0], sizes={"train": 1}, fingerprint="", **defaults | fields,
    )  # fmt: skip
    return NormalizedModel("threshold", {}, info, network=network).eval()

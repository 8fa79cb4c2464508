"""A generated orthophoto with building polygons, for trying the commands without data."""

import json
from pathlib import Path

import numpy as np
import rasterio
import rasterio.features
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from shapely import affinity

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import atomic_path, write_bytes
from lit_rotinv.io.grid import LONGITUDE_LATITUDE, Grid

TRANSFORM = Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
LOT_SIZE = 48
GROUND_COLOR = (95, 120, 75)
ROAD_COLOR = (125, 125, 125)
ROOF_COLORS = ((170, 85, 70), (135, 135, 140), (90, 110, 160))


def write_example(directory: Path, size: int = 768) -> list[Path]:
    """Write `ortho.tif` in UTM and `buildings.geojson` in longitude and latitude.

    Raises:
        InputError: One of the two files exists.
    """
    image_path = directory / "ortho.tif"
    label_path = directory / "buildings.geojson"
    for path in filter(Path.exists, (image_path, label_path)):
        raise InputError(f"{path}: exists already; choose another directory")
    rng = np.random.default_rng(0)
    grid = Grid(size, size, TRANSFORM, CRS.from_epsg(32632))
    lots = [lot for lot in grid.window.split(LOT_SIZE, LOT_SIZE) if rng.random() < 0.7]
    buildings = []
    for lot in lots:
        x, y = np.array(lot.box.centroid.coords[0]) + rng.uniform(-5, 5, 2)
        half_width, half_height = rng.uniform(7, 14, 2)
        outline = shapely.box(x - half_width, y - half_height, x + half_width, y + half_height)
        buildings.append(affinity.rotate(outline, rng.uniform(0, 180)))
    offsets = range(0, size, 4 * LOT_SIZE)
    roads = [shapely.box(0, y - 3, size, y + 3) for y in offsets]
    # Shadows all fall one way, which is what makes a plain network depend on orientation.
    shadows = [affinity.translate(building, 3, 2) for building in buildings]
    colors = np.array([GROUND_COLOR, ROAD_COLOR, (40, 50, 40), *ROOF_COLORS])
    shapes = [(road, 1) for road in roads] + [(shadow, 2) for shadow in shadows]
    shapes += [(building, 3 + int(rng.integers(len(ROOF_COLORS)))) for building in buildings]
    indices = rasterio.features.rasterize(shapes, grid.size, dtype="uint8")
    pixels = colors[indices].transpose(2, 0, 1) + rng.normal(0, 12, (1, size, size))
    with (
        atomic_path(image_path) as temporary_path,
        rasterio.open(
            temporary_path, "w", "GTiff", size, size, 3, grid.crs, TRANSFORM, "uint8", tiled=True
        ) as dataset,
    ):
        dataset.write(pixels.clip(1, 255).astype(np.uint8))
    features = [
        {"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(polygon)}
        for polygon in grid.from_pixels(np.array(buildings, object), LONGITUDE_LATITUDE)
    ]
    write_bytes(
        label_path, json.dumps({"type": "FeatureCollection", "features": features}).encode()
    )
    return [image_path, label_path]

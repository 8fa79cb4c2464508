"""An orthophoto whose pixels hold their coordinates, and its buildings."""

import logging

import numpy as np
import pytest
import torch
from geo_helpers import (
    make_box,
    write_geotiff,
    write_vector,
)

from data_modules.scenes.geo import GeoData
from lit_rotinv.datasets.info import IGNORE_INDEX

SIZE = 192
ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE]
# The first two bands hold each pixel's row and column, so a crop tells where it came from.
COORDINATES = np.stack([ROWS + 1, COLUMNS + 1, ROWS * 0 + 9]).astype(np.uint16)
BUILDINGS = [make_box(x, y, x + 9, y + 6) for x in range(4, SIZE, 24) for y in range(5, SIZE, 24)]
IS_BUILDING = ((COLUMNS - 4) % 24 < 9) & ((ROWS - 5) % 24 < 6)


@pytest.fixture
def write_inputs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name in ("lit_rotinv", "data_modules"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
        caplog.set_level(logging.INFO, name)
    write_geotiff("ortho.tif", COORDINATES)
    write_vector("buildings.geojson", BUILDINGS, "EPSG:4326")


def load_data(images="ortho.tif", labels="buildings.geojson", **options):
    data = GeoData(images, labels, **{"crop_size": 32} | options)
    assert data.info.task == "segmentation"
    return data


def collect_labels(data, split):
    """Return the labels that a split scores or trains on, as one (SIZE, SIZE) array."""
    result = np.full((SIZE, SIZE), IGNORE_INDEX, np.uint8)
    windows = data.evaluation_windows.get(split) or [(s, None) for s in data.training_scenes]
    for scene, window in windows:
        labels = scene.labels.read(window)
        rows, columns = scene.image.read(window)[:2, labels != IGNORE_INDEX].round().astype(int) - 1
        result[rows, columns] = labels[labels != IGNORE_INDEX]
    return result


def dilate(mask, radius):
    pooled = torch.max_pool2d(torch.tensor(mask)[None].float(), 2 * radius + 1, 1, radius)
    return pooled[0].numpy() > 0


def write_sparse_polygons():
    boxes = [make_box(x, y, x + 11, y + 11) for x in range(8, 180, 36) for y in range(8, 180, 36)]
    names = ["forest", "water"] * 12 + ["sand"]
    return write_vector("fields.gpkg", boxes, name=names), boxes

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import write_tiff

from lit_rotinv.datasets.crops import read_crop, read_warped_crop
from lit_rotinv.io.grid import Window
from lit_rotinv.io.raster import Raster

# The two bands hold each pixel's row and column.
COORDINATES = np.indices((90, 100)).astype(np.float32) + 1
LABELS = np.random.default_rng(0).integers(0, 5, (90, 100), dtype=np.uint8)
WINDOW = Window(30, 40, 32, 32)


@pytest.fixture
def scene(tmp_path):
    labels = SimpleNamespace(read=lambda window: LABELS[window.slices])
    return SimpleNamespace(
        image=Raster(write_tiff(tmp_path / "a.tif", COORDINATES, 1)), labels=labels
    )


@pytest.mark.parametrize("window", [WINDOW, Window(0, 68, 32, 32)])
@pytest.mark.parametrize("count", range(4))
def test_right_angle_equals_rot90(scene, window, count):
    image, labels = read_warped_crop(scene, window, True, 90 * count, 1)
    expected_image, expected_labels = read_crop(scene, window, True)
    np.testing.assert_allclose(image, np.rot90(expected_image, count, (1, 2)), atol=1e-3)
    np.testing.assert_array_equal(labels, np.rot90(expected_labels, count))


@pytest.mark.parametrize(("degrees", "step"), [(45, 1.0), (200, 1.2), (0, 0.7), (17, 0.5)])
def test_corners_come_from_the_scene_with_their_labels(scene, degrees, step):
    image, labels = read_warped_crop(scene, WINDOW, True, degrees, step)
    rows, columns = image - 1
    radius = np.hypot(*(np.indices((32, 32)) - 15.5))
    np.testing.assert_allclose(np.hypot(rows - 45.5, columns - 55.5), step * radius, atol=1e-3)
    expected = LABELS[rows.round().astype(int), columns.round().astype(int)]
    # A coordinate halfway between two pixels can round either way.
    assert (labels == expected).mean() > 0.9

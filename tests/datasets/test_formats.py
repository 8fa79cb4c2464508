import numpy as np
import pytest
import rasterio
from helpers import write_tiff

from lit_rotinv.datasets.formats import PixelFormat, RunReader, match_bands, open_training_sources
from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.errors import InputError
from lit_rotinv.io.raster import Raster, ReadOptions

NAMES = ["b02", "b03", "b04"]
BANDS = np.random.default_rng(0).integers(200, 2200, (3, 64, 64), np.uint16)
INFO = DataInfo(
    "sentinel", "segmentation", ["land", "water"], [1, 1], [1200] * 3, [577] * 3, [200, 2200], {},
    "", dtype="uint16", band_names=NAMES, stored_bands=[3], low_percentiles=[220] * 3,
)  # fmt: skip


def test_bands_are_matched_by_name(tmp_path):
    raster = Raster(write_tiff(tmp_path / "bgr.tif", BANDS[::-1], names=["Blue", "Green", "Red"]))
    matched = match_bands(raster, PixelFormat(3, "uint16", ("red", "green", "blue")))
    np.testing.assert_array_equal(matched.read(), BANDS)
    with pytest.raises(InputError, match="training images are nir, red, green"):
        match_bands(raster, PixelFormat(3, "uint16", ("nir", "red", "green")))


def test_training_bands_are_selected_from_more_bands(tmp_path):
    bands = np.stack([BANDS[0] + 7, BANDS[2], BANDS[0], BANDS[1], BANDS[1] + 7])
    path = write_tiff(tmp_path / "a.tif", bands, names=["B01", "B04", "B02", "B03", "B08"])
    np.testing.assert_array_equal(RunReader(INFO).open(path).read(), BANDS)
    overridden = RunReader(INFO, bands=["B08", "B01", 2]).open(path)
    np.testing.assert_array_equal(overridden.read(), bands[[4, 0, 1]])


def test_untagged_sentinel_offset_is_rejected_with_an_option_that_works(tmp_path):
    path = write_tiff(tmp_path / "a.tif", BANDS + 1000, 10, NAMES)
    with pytest.raises(InputError, match="Pass --offset=-1000"):
        RunReader(INFO).open(path)
    np.testing.assert_array_equal(RunReader(INFO, offset=-1000).open(path).read(), BANDS)
    np.testing.assert_array_equal(RunReader(INFO, offset=0).open(path).read(), BANDS + 1000)


def test_other_shift_is_a_warning(tmp_path, caplog):
    RunReader(INFO).open(write_tiff(tmp_path / "a.tif", BANDS + 100, 10, NAMES))
    assert not caplog.text
    RunReader(INFO).open(write_tiff(tmp_path / "b.tif", BANDS + 2000, 10, NAMES))
    assert "b.tif: the first percentile of every band is shifted by about +" in caplog.text


def test_untagged_zero_border_is_rejected_with_an_option_that_works(tmp_path):
    is_border = np.add.outer(np.arange(64), np.arange(64)) > 100
    path = write_tiff(tmp_path / "a.tif", np.where(is_border, 0, BANDS), 10, NAMES)
    with pytest.raises(InputError, match=r"border of zeros.*--nodata 0"):
        RunReader(INFO).open(path)
    np.testing.assert_array_equal(
        np.isnan(RunReader(INFO, nodata=0).open(path).read()[0]), is_border
    )


def test_values_on_another_scale_are_rejected(tmp_path):
    path = write_tiff(tmp_path / "a.tif", BANDS / np.float32(10_000), 10, NAMES)
    with pytest.raises(InputError, match="far from the training range of 200 to 2200"):
        RunReader(INFO).open(path)


def test_training_images_with_and_without_scale_tags_are_rejected(tmp_path):
    paths = [write_tiff(tmp_path / name, BANDS) for name in ("a.tif", "b.tif")]
    with rasterio.open(paths[0], "r+") as file:
        file.scales = [1e-4] * 3
    with pytest.raises(InputError, match=r"b\.tif: has no scale tag"):
        open_training_sources(paths, ReadOptions())

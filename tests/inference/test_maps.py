"""Maps of a model whose correct output is known."""

import csv
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.features
import shapely
import torch
from geo_helpers import make_blocks, make_box, make_image, make_model, write_geotiff, write_vector
from helpers import read_band, write_image, write_tiff
from pyproj import Geod, Transformer
from rio_cogeo import cog_validate

import lit_rotinv
from lit_rotinv.errors import InputError
from lit_rotinv.inference import scenes
from lit_rotinv.inference.polygons import trace_polygons
from lit_rotinv.io.grid import Grid

LABELS = make_blocks((90, 140))


@pytest.fixture(autouse=True)
def write_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_geotiff("a.tif", make_image(LABELS))


def predict(model=None, inputs="a.tif", out="out", **options):
    result = lit_rotinv.predict(model or make_model(), inputs, out, **options)
    assert not result.failures
    return result


def read_areas(path="out/a.areas.csv"):
    return [float(row["area_m2"]) for row in csv.DictReader(Path(path).read_text().splitlines())]


@pytest.mark.parametrize(
    ("values", "dtype", "nodata"),
    [
        ([10, 20, 80], "uint8", 255),
        ([0, 128, 255], "uint8", 254),
        ([111, 312, 523], "uint16", 65535),
        ([-1, 0, 1], "int32", 2**31 - 1),
    ],
)
def test_map_and_array_hold_the_label_values(values, dtype, nodata):
    image = make_image(LABELS)
    image[:, :5] = 0
    write_geotiff("a.tif", image, nodata=0)
    model = make_model(mask_values=values)
    predict(model)
    expected = np.where(image[0] > 0, np.array(values)[LABELS], nodata)
    with rasterio.open("out/a.tif") as dataset:
        assert (dataset.dtypes[0], dataset.nodata) == (dtype, nodata)
        assert (
            dataset.tags()[f"class_{values[2]}"] == "class 2"
            and (dataset.read(1) == expected).all()
        )
    for array in (np.ma.masked_equal(image, 0), torch.tensor(np.where(image > 0, image, np.nan))):
        np.testing.assert_array_equal(lit_rotinv.predict_array(model, array), expected)


def test_predict_array_rejects_another_layout_or_scale():
    with pytest.raises(InputError, match=r"shape \(1, H, W\), got \(90, 140, 1\)"):
        lit_rotinv.predict_array(make_model(), LABELS[..., None])
    with pytest.raises(InputError, match="far from the training range"):
        lit_rotinv.predict_array(make_model(), make_image(LABELS) / 255)


def test_map_is_a_cog_with_overviews():
    labels = make_blocks((600, 1100), block_size=50)
    predict(
        make_model(tile_size=512, tile_overlap=32),
        write_geotiff("b.tif", make_image(labels)),
        confidence=True,
    )
    for path in ("out/b.tif", "out/b.confidence.tif"):
        assert cog_validate(path, strict=True) == (True, [], [])
    with rasterio.open("out/b.tif", overview_level=0) as overview:
        assert (overview.read(1) == labels[::2, ::2]).all()


def test_polygons_rasterize_to_the_map_and_sum_to_its_areas():
    predict(make_model(mask_values=[0, 4, 9]), polygons=True, probabilities=True)
    metadata, _, polygons, (names, values, areas) = pyogrio.raw.read("out/a.gpkg")
    assert list(metadata["fields"]) == ["class", "value", "area_m2"] and set(
        names[values == 9]
    ) == {"class 2"}
    with rasterio.open("out/a.tif") as dataset:
        shapes = zip(shapely.from_wkb(polygons), values, strict=True)
        burned = rasterio.features.rasterize(
            shapes, dataset.shape, 255, transform=dataset.transform
        )
        assert (burned == dataset.read(1)).all() and metadata["crs"] == dataset.crs
    assert (
        [areas[values == v].sum() for v in (0, 4, 9)]
        == read_areas()
        == np.bincount(LABELS.ravel()).tolist()
    )
    with rasterio.open("out/a.probabilities.tif") as dataset:
        assert (dataset.read().argmax(0) == LABELS).all() and dataset.descriptions[1] == "class 1"
        np.testing.assert_allclose(dataset.read().sum(0), 1, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_polygons_are_not_split_at_strip_borders(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.choice(4, (41, 37), p=[0.05, 0.7, 0.15, 0.1]).astype(np.uint8)
    with rasterio.open(write_tiff("numbers.tif", numbers[None])) as dataset:
        batches = list(trace_polygons(dataset, Grid(41, 37), 37 * (seed + 1)))
    polygons, values = map(np.concatenate, zip(*batches, strict=True))
    expected = list(rasterio.features.shapes(numbers, numbers > 0))
    assert len(polygons) == len(expected) and shapely.is_valid(polygons).all()
    for shape, value in expected:
        assert shapely.equals(polygons[values == value], shapely.geometry.shape(shape)).sum() == 1


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", (0.01, 0, 10, 0, -0.01, 61)),
        ("EPSG:3857", (900, 0, 1e6, 0, -900, 8.5e6)),
        ("EPSG:3413", (30, 0, 0, 0, -30, -1e5)),
    ],
)
def test_areas_are_those_on_the_ellipsoid(crs, transform):
    transform = rasterio.Affine(*transform)
    labels = (np.arange(90)[:, None] > 29).repeat(140, 1).astype(np.uint8)
    predict(
        inputs=write_tiff("b.tif", make_image(labels), crs=crs, transform=transform), polygons=True
    )
    to_degrees = Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform
    expected = []
    for top, bottom in ((0, 30), (30, 90)):
        columns, rows = shapely.get_coordinates(shapely.box(0, top, 140, bottom).segmentize(1)).T
        outline = to_degrees(*transform @ (columns, rows))
        expected.append(abs(Geod(ellps="WGS84").polygon_area_perimeter(*outline)[0]))
    assert read_areas("out/b.areas.csv")[:2] == pytest.approx(expected, rel=1e-4)
    assert sorted(pyogrio.raw.read("out/b.gpkg")[3][2]) == pytest.approx(expected, rel=1e-4)


def test_sieve_removes_small_regions_but_not_nodata():
    labels = np.zeros((40, 40), np.uint8)
    labels[5:7, 5:7] = labels[20:30, 20:30] = 1
    image = make_image(labels)
    image[0, 35, 3] = 0
    predict(inputs=write_geotiff("b.tif", image, nodata=0), sieve=5)
    labels[5:7, 5:7] = 0
    labels[35, 3] = 255
    assert (read_band("out/b.tif") == labels).all()


@pytest.mark.parametrize("scale", [1, 0.5])
def test_area_of_interest_masks_the_map_and_changes_nothing_inside(scale):
    model = make_model(kernel_size=5, scale=scale)
    predict(model, out="whole")
    predict(
        model,
        aoi=write_vector(
            "aoi.gpkg", [make_box(3, 7, 30, 25), make_box(100, 60, 131, 80)], "EPSG:4326"
        ),
    )
    inside = np.zeros(LABELS.shape, bool)
    inside[7:25, 3:30] = inside[60:80, 100:131] = True
    assert (read_band("out/a.tif") == np.where(inside, read_band("whole/a.tif"), 255)).all()


def test_files_of_a_mosaic_have_no_seams():
    model = make_model(kernel_size=5, crop_size=128)
    labels = make_blocks((128, 128), block_size=64)
    image = make_image(labels)
    predict(model, write_geotiff("whole.tif", image))
    for left in (0, 96):
        write_geotiff(f"chips/{left}.tif", image[:, :, left : left + 96], 0, left)
    predict(model, "chips")
    joined = np.hstack([read_band(f"out/{left}.tif") for left in (0, 96)])
    assert (joined == read_band("out/whole.tif")).all()
    predict(model, "chips/0.tif", "alone")
    assert (read_band("alone/0.tif") != joined[:, :96]).any()


def test_band_files_make_one_map():
    model = make_model(stack_bands=True, bands=[2], stored_bands=[2])
    write_geotiff("bands/scene_B1.tif", make_image(LABELS * 0))
    write_geotiff("bands/scene_B2.tif", make_image(LABELS).astype(np.float32))
    predict(model, "bands/*.tif")
    assert (read_band("out/scene.tif") == LABELS).all()


@pytest.mark.parametrize("scale", [1, 0.6, 2])
def test_panels_and_processes_give_the_map_of_one_pass(monkeypatch, scale):
    model = make_model(kernel_size=3, scale=scale)
    inputs = [write_geotiff("b.tif", make_image(make_blocks((70, 1200))), 500), "a.tif"]
    predict(model, inputs, "single", confidence=True)
    monkeypatch.setattr(scenes, "MAX_ROW_BYTES", 1)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "201":
        assert not Path("out/b.tif").exists()
        for name in ("RANK", "LOCAL_RANK"):
            monkeypatch.setenv(name, rank)
        predict(model, inputs, confidence=True)
    assert {path.name for path in Path("out").iterdir()} == {
        p.name for p in Path("single").iterdir()
    }
    for name in ("a.tif", "b.tif", "b.confidence.tif"):
        assert (read_band(f"out/{name}") == read_band(f"single/{name}")).all()


def test_repeated_prediction_skips_only_current_maps():
    write_geotiff("b.tif", make_image(LABELS), 500)
    predict()
    result = predict(inputs=["a.tif", "b.tif"])
    assert result.skipped == [Path("out/a.tif")] and Path("out/b.tif") in result.written
    write_geotiff("a.tif", make_image(2 - LABELS))
    for model in (make_model(), make_model(kernel_size=3)):
        assert "a.tif: exists already" in lit_rotinv.predict(model, "a.tif", "out").failures[0]


def test_overwrite_removes_stale_companions_and_no_file_of_the_user():
    predict(confidence=True, polygons=True)
    for name in ("a.tif.ovr", "a.tif.aux.xml", "notes.txt"):
        Path("out", name).write_text("")
    predict(overwrite=True)
    assert {p.name for p in Path("out").iterdir()} == {
        "a.tif",
        "a.areas.csv",
        "a.preview.jpg",
        "notes.txt",
    }
    labels = write_vector("out/a.gpkg", [make_box(0, 0, 9, 9)]).read_bytes()
    predict(overwrite=True)
    write_geotiff("masks/a.tif", LABELS[None])
    for out in ("out", "masks"):
        result = lit_rotinv.predict(make_model(), "a.tif", out, overwrite=True, polygons=True)
        assert "is not a result of predict" in result.failures[0]
    assert Path("out/a.gpkg").read_bytes() == labels and (read_band("masks/a.tif") == LABELS).all()


def test_write_error_on_the_preview_leaves_no_result(monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    write_image("b.png", make_image(LABELS)[0])
    with pytest.raises(OSError, match="No space left"):
        predict(inputs="b.png")
    assert not list(Path("out").iterdir())


def test_transparent_png_pixel_is_nodata():
    alpha = np.full(LABELS.shape, 255, np.uint8)
    alpha[3, 4] = 0
    predict(inputs=write_image("b.png", np.dstack([make_image(LABELS)[0], alpha])))
    assert (read_band("out/b.png") == np.where(alpha, LABELS, 255)).all()


@pytest.mark.parametrize("mirror_nodata", [True, False])
def test_nodata_edge_grows_no_false_class(mirror_nodata):
    image = np.full((1, 64, 64), 30.0)
    image[:, :21] = image[:, :, 50:] = np.nan
    result = lit_rotinv.predict_array(
        make_model(kernel_size=5, crop_size=64, mirror_nodata=mirror_nodata), image
    )
    assert (result[21:60, 4:50] == 2).all() == mirror_nodata


def test_overwrite_keeps_a_companion_that_is_the_area_of_interest():
    predict(polygons=True)
    result = lit_rotinv.predict(make_model(), "a.tif", "out", aoi="out/a.gpkg", overwrite=True)
    assert "would replace the area of interest" in result.failures[0]
    assert Path("out/a.gpkg").exists()

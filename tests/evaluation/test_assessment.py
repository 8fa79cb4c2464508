from pathlib import Path

import numpy as np
import pytest
import rasterio
from geo_helpers import make_blocks, make_box, make_point, write_geotiff, write_vector
from helpers import read_json, run_cli
from sklearn import metrics

from lit_rotinv import assess
from lit_rotinv.errors import InputError

VALUES = np.array([10, 20, 80], np.uint8)
NAMES = ["=crop", "forest", "water"]
MAP = VALUES[make_blocks((64, 96), block_size=5)]
REFERENCE = VALUES[make_blocks((64, 96), block_size=16, seed=1)]
MAP[:, :40] = REFERENCE[:, :40]


@pytest.fixture(autouse=True)
def write_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rasterio.open(write_geotiff("map.tif", MAP[None]), "r+") as dataset:
        dataset.update_tags(**{f"class_{v}": name for v, name in zip(VALUES, NAMES, strict=True)})


def assert_equals_sklearn(actual, target, predicted, names=NAMES):
    target = target.ravel()
    predicted = predicted.ravel()
    expected = {
        "accuracy": metrics.accuracy_score(target, predicted),
        "kappa": metrics.cohen_kappa_score(target, predicted),
        "miou": metrics.jaccard_score(target, predicted, average="macro"),
    }
    functions = {
        "iou": metrics.jaccard_score,
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "f1": metrics.f1_score,
    }
    for key, function in functions.items():
        scores = function(target, predicted, average=None, zero_division=0)
        expected |= {f"{key}/{name}": score for name, score in zip(names, scores, strict=True)}
    assert {key: actual[key] for key in expected} == pytest.approx(expected)


def test_coarser_raster_with_nodata_and_the_written_files():
    reference = REFERENCE[::2, ::2].copy()
    reference[:4] = 0
    write_geotiff("reference.tif", reference[None], pixel_size=2, nodata=0)
    assert "kappa" in run_cli("assess", "map.tif", "reference.tif", "--out", "out")
    assert_equals_sklearn(read_json("out/metrics.json"), REFERENCE[8:], MAP[8:])
    counts = metrics.confusion_matrix(REFERENCE[8:].ravel(), MAP[8:].ravel())
    assert Path("out/confusion.csv").read_text().splitlines()[1] == "'=crop,{},{},{}".format(
        *counts[0]
    )
    assert Path("out/confusion.png").exists()


@pytest.mark.parametrize("field", ["name", "code"])
def test_polygons_in_another_crs_match_by_name_or_value(field):
    corners = [(x, y) for x in range(0, 96, 16) for y in range(0, 48, 16)]
    codes = [int(REFERENCE[y, x]) for x, y in corners]
    names = [NAMES[VALUES.tolist().index(code)] for code in codes]
    boxes = [make_box(x, y, x + 16, y + 16) for x, y in corners]
    write_vector("a.gpkg", boxes, "EPSG:4326", **{field: names if field == "name" else codes})
    assert_equals_sklearn(
        assess("map.tif", "a.gpkg", label_field=field).metrics, REFERENCE[:48], MAP[:48]
    )


def test_each_point_counts_once():
    rows, columns = np.random.default_rng(0).integers(64, size=(2, 900))
    points = [make_point(x + 0.3, y + 0.8) for x, y in zip(columns, rows, strict=True)]
    write_vector("a.shp", points, id=REFERENCE[rows, columns].astype(int))
    result = assess("map.tif", "a.shp", label_field="id")
    assert result.confusion.sum() == 900
    assert_equals_sklearn(result.metrics, REFERENCE[rows, columns], MAP[rows, columns])


def test_single_class_polygons_on_an_untagged_map_and_the_test_ground_of_a_split():
    predicted = (MAP == 20).astype(np.uint8)
    write_geotiff("binary.tif", 255 * predicted[None])
    write_vector("roofs.geojson", [make_box(10, 5, 70, 30)], "EPSG:4326")
    write_vector(
        "split.gpkg", [make_box(0, 0, 30, 64), make_box(40, 0, 96, 64)], split=["train", "test"]
    )
    target = np.zeros_like(predicted)
    target[5:30, 10:70] = 1
    result = assess("binary.tif", "roofs.geojson", aoi="split.gpkg")
    assert_equals_sklearn(result.metrics, target[:, 40:], predicted[:, 40:], ["0", "255"])


def test_reference_class_that_the_map_lacks_counts_as_an_error():
    reference = REFERENCE.copy()
    reference[:10] = 90
    result = assess("map.tif", write_geotiff("a.tif", reference[None]))
    assert_equals_sklearn(result.metrics, reference, MAP, [*NAMES, "90"])


def test_ambiguous_or_disjoint_references_are_rejected():
    boxes = [make_box(0, 0, 9, 9), make_box(20, 0, 29, 9)]
    write_vector("a.gpkg", boxes, name=["sand", "rock"])
    with pytest.raises(InputError, match="the map has 3 classes, so --label_field"):
        assess("map.tif", "a.gpkg")
    with pytest.raises(InputError, match=r"a.gpkg: none of its classes \(rock, sand\)"):
        assess("map.tif", "a.gpkg", label_field="name")
    with pytest.raises(InputError, match=r"b.tif: has no class names"):
        assess(write_geotiff("b.tif", MAP[None]), "a.gpkg", label_field="name")
    with pytest.raises(InputError, match=r"c.tif: does not overlap"):
        assess("map.tif", write_geotiff("c.tif", MAP[None], 500))


def test_nodata_of_a_binary_map_is_not_its_foreground():
    labels = np.zeros((1, 64, 64), np.uint8)
    labels[..., 32:] = 255
    with rasterio.open(write_geotiff("binary.tif", labels, nodata=255), "r+") as dataset:
        dataset.update_tags(class_0="background", class_1="roofs")
    write_vector("roofs.gpkg", [make_box(32, 0, 64, 64), make_box(2, 2, 6, 6)])
    assert assess("binary.tif", "roofs.gpkg").confusion.tolist() == [[32 * 64 - 16, 0], [16, 0]]


@pytest.mark.parametrize(
    ("count", "field", "ignore"),
    [(1, "code", []), (2, "code", [20]), (3, "code", ["forest"]), (3, "name", [20])],
)
def test_one_remaining_class_does_not_make_the_outside_background(count, field, ignore):
    boxes = [make_box(x, 0, x + 8, 8) for x in (0, 10, 20)][:count]
    fields = {"code": [10, 20, 20][:count], "name": ["=crop", "forest", "forest"][:count]}
    write_vector("reference.gpkg", boxes, **fields)
    result = assess("map.tif", "reference.gpkg", label_field=field, ignore=ignore)
    assert result.confusion.sum(1).tolist() == [64, 0, 0]


def test_options_that_would_have_no_effect_are_rejected():
    write_vector("reference.gpkg", [make_box(0, 0, 8, 8), make_box(9, 0, 17, 8)], name=NAMES[1:])
    with pytest.raises(InputError, match="has no class 'forrest' to ignore"):
        assess("map.tif", "reference.gpkg", label_field="name", ignore=["forrest"])
    with pytest.raises(InputError, match="outside applies only to polygons"):
        assess("map.tif", "map.tif", outside="background")


def test_values_that_share_a_color_stay_distinct():
    with rasterio.open(write_geotiff("colored.tif", MAP[None]), "r+") as dataset:
        dataset.write_colormap(1, {10: (0, 99, 0), 20: (0, 99, 0), 80: (0, 0, 255)})
    result = assess("colored.tif", write_geotiff("reference.tif", REFERENCE[None]))
    assert_equals_sklearn(result.metrics, REFERENCE, MAP, ["10", "20", "80"])

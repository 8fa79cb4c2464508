from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
import torch
from geo_helpers import (
    UTM,
    make_box,
    write_geotiff,
    write_vector,
)
from helpers import read_json, run_cli
from orthophoto_helpers import (
    COLUMNS,
    COORDINATES,
    ROWS,
    SIZE,
    collect_labels,
    dilate,
    load_data,
    write_sparse_polygons,
)
from orthophoto_helpers import write_inputs as write_inputs

from data_modules.scenes.geo import GeoData
from lit_rotinv.datasets import ground
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.tasks.segmentation import Segmentation

pytestmark = pytest.mark.usefixtures("write_inputs")


@pytest.mark.parametrize("seed", range(4))
def test_splits_keep_a_gap_and_crops_show_no_held_out_pixel(seed):
    data = load_data(split_seed=seed, block_size=24 + 8 * seed, gap=3)
    train, val, test = (collect_labels(data, s) != IGNORE_INDEX for s in ("train", "val", "test"))
    assert not (dilate(val | test, 3) & train).any() and not (dilate(test, 3) & val).any()
    assert 0.06 < test.mean() < 0.2 and train.mean() > 0.5
    for step in range(10):
        rows, columns = data.get_training_batch(0, step, 0, 1).images[:, :2].transpose(0, 1)
        # Mirrored pixels at corners are averages of two, which have no coordinates.
        is_whole = (rows % 1 == 0) & (columns % 1 == 0)
        held_out = (val | test)[rows[is_whole].long() - 1, columns[is_whole].long() - 1]
        assert held_out.mean() < 0.002
    assert np.isnan(data.training_scenes[0].image.read()[0][val | test]).all()


@pytest.mark.parametrize("seed", range(4))
def test_sparse_polygons_stay_whole_and_every_class_is_trained(seed, caplog):
    data = load_data(labels=write_sparse_polygons()[0], label_field="name", split_seed=seed)
    assert "outside the polygons is unlabelled" in caplog.text
    assert data.info.classes == ["forest", "sand", "water"] and all(data.info.class_counts)
    counts = [
        (collect_labels(data, split) != IGNORE_INDEX)[8:188, 8:188]
        .reshape(5, 36, 5, 36)
        .sum((1, 3))
        for split in ("train", "val", "test")
    ]
    assert (np.sort(counts, 0) == np.array([0, 0, 121])[:, None, None]).all()


def test_crops_hold_labels_and_rare_classes_are_oversampled():
    data = load_data(labels=write_sparse_polygons()[0], label_field="name")
    labels = torch.cat([data.get_training_batch(0, step, 0, 1).labels for step in range(25)])
    assert (labels != IGNORE_INDEX).any(2).any(1).all()
    sand_fraction = data.info.class_counts[1] / sum(data.info.class_counts)
    assert (labels == 1).any(2).any(1).float().mean() > 1.7 * sand_fraction


def test_dates_of_a_footprint_are_in_one_split():
    for index in range(3):
        write_geotiff(
            f"dates/{index}.tif", COORDINATES + np.array([0, 0, index], np.uint16)[:, None, None]
        )
    data = load_data("dates")
    masks = [scene.labels.read() != IGNORE_INDEX for scene in data.training_scenes]
    assert len(masks) == 3 and all((mask == masks[0]).all() for mask in masks)
    assert not (masks[0] & (collect_labels(data, "test") != IGNORE_INDEX)).any()
    assert data.info.sizes["test"] == 3 * load_data().info.sizes["test"]


def test_areas_select_the_ground_and_the_splits():
    areas = {"aoi": (0, 0, 150, SIZE), "val_aoi": (0, 0, 50, 60), "test_aoi": (0, 130, SIZE, SIZE)}
    data = load_data(
        gap=2, **{k: write_vector(f"{k}.gpkg", [make_box(*x)]) for k, x in areas.items()}
    )
    train, val, test = (collect_labels(data, s) != IGNORE_INDEX for s in ("train", "val", "test"))
    assert (test == (ROWS >= 130) & (COLUMNS < 150)).all() and (
        val == (ROWS < 60) & (COLUMNS < 50)
    ).all()
    assert (train == (COLUMNS < 150) & ~dilate(val | test, 2)).mean() > 0.999


def test_estimated_counts_of_large_data_agree_with_exact_ones(monkeypatch):
    exact = load_data().info.class_counts
    monkeypatch.setattr(ground, "MAX_EXACTLY_COUNTED_PIXELS", 0)
    assert load_data().info.class_counts == pytest.approx(exact, rel=0.1)


def test_fine_tuning_and_testing_avoid_the_ground_that_a_run_used():
    first = load_data()
    seen = (collect_labels(first, "train") != IGNORE_INDEX) | (
        collect_labels(first, "val") != IGNORE_INDEX
    )
    tuned = GeoData("ortho.tif", "buildings.geojson", split_seed=5, block_size=16)
    tuned.lineage = first.lineage.without_test()
    assert (
        tuned.info.sizes["test"] and not (collect_labels(tuned, "test") != IGNORE_INDEX)[seen].any()
    )
    tested = GeoData(write_geotiff("half.tif", COORDINATES[:, :96]), "buildings.geojson")
    tested.configure_for_evaluation(first.info, {}, first.lineage)
    assert (
        tested.info.sizes["test"]
        and not (collect_labels(tested, "test") != IGNORE_INDEX)[seen].any()
    )


def test_run_saves_its_split_and_test_repeats_its_scores():
    small = (
        "--model.options.width 2 --model.options.depth 1 --model.sweep_size 1 --data.crop_size 32"
    )
    data = ("--data.images", "ortho.tif", "--data.labels", "buildings.geojson")
    run_cli(
        "fit",
        "-c",
        "unet_ring",
        "-c",
        "geo",
        *data,
        *small.split(),
        "--trainer.max_steps=2",
        "--run_dir=run",
    )
    metadata, _, polygons, (splits,) = pyogrio.raw.read("run/split.gpkg")
    assert metadata["crs"] == UTM and set(splits) == {"train", "val", "test"}
    test_area = shapely.area(shapely.from_wkb(polygons[splits == "test"])).sum()
    assert np.sum(read_json("run/details.json")["confusion"]) == test_area
    assert Path("run/split.png").exists()
    run_cli("test", "run", "--out", "scores.json")
    assert read_json("scores.json").items() <= read_json("run/metrics.json").items()


def test_balanced_class_weights_are_not_applied_on_top_of_balanced_crops():
    sparse = load_data(labels=write_sparse_polygons()[0], label_field="name")
    for data, has_weights in ((sparse, False), (load_data(), True)):
        task = Segmentation(name="unet_ring", options={"width": 2}, class_weights="balanced")
        task.build_model(data.info)
        assert (task.loss_weights is not None) == has_weights


def test_default_epoch_length_follows_the_labelled_area():
    dense = load_data(epoch_steps=None)
    assert dense.get_steps_per_epoch(1) == round(sum(dense.info.class_counts) / 32**2) > 20
    sparse = load_data(labels=write_sparse_polygons()[0], label_field="name", epoch_steps=None)
    assert sparse.get_steps_per_epoch(1) == 20

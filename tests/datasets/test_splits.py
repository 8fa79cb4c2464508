import itertools

import numpy as np
import pytest
import rasterio.warp
import shapely
from rasterio import Affine
from rasterio.crs import CRS

from lit_rotinv.datasets.identity import Identity
from lit_rotinv.datasets.leaks import FOOTPRINT_MARGIN, Item
from lit_rotinv.datasets.lineage import Lineage
from lit_rotinv.datasets.splits import (
    SplitOptions,
    find_directory_splits,
    parse_split_name,
    select_unseen_items,
    split_items,
)
from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Grid

ZONE_33 = CRS.from_epsg(32633)
OPTIONS = SplitOptions(0.15, 0.15)
CHIP_SIZE = 32


def make_item(index, grid=None, orbit=None, **fields):
    thumbnail = np.random.default_rng(index).random(256, np.float32)
    footprint = grid.compute_footprint(FOOTPRINT_MARGIN) if grid else None
    identity = Identity(f"content{index}", f"orbit{index if orbit is None else orbit}", thumbnail)
    return Item(f"{index}.tif", identity, **{"group": str(index)} | fields, footprint=footprint)


def make_chip(x, y, crs=ZONE_33):
    """Return a chip of 1 m pixels, `x` and `y` metres from a point in zone 33."""
    (left,), (top,) = rasterio.warp.transform(ZONE_33, crs, [3e5 + x], [6e6 - y])
    return Grid(CHIP_SIZE, CHIP_SIZE, Affine(1, 0, left, 0, -1, top), crs)


def compute_pixel_centers_hull(grid):
    """Return the convex hull of the pixel centers in zone 33."""
    centers = np.array(list(itertools.product((0.5, CHIP_SIZE - 0.5), repeat=2)))
    points = rasterio.warp.transform(grid.crs, ZONE_33, *grid.transform @ tuple(centers.T))
    return shapely.MultiPoint(np.transpose(points)).convex_hull


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Train", "train"), ("training_data", "train"), ("1_train", "train"),
        ("train2017", "train"), ("2_val", "val"), ("test_images", "test"),
        ("TRAINDATA", "train"), ("eval", "val"), ("Validation Set", "val"), ("testData", "test"),
        ("train_station", None), ("trainval", None), ("contest", None), ("valley", None),
    ],
)  # fmt: skip
def test_parse_split_name(name, expected):
    assert parse_split_name(name) == expected


@pytest.mark.parametrize(
    "names", [("city_train", "city_test"), ("trainA", "testA"), ("train", "test_new")]
)
def test_ambiguous_split_directories_are_rejected(names):
    with pytest.raises(InputError, match="look like splits"):
        find_directory_splits([name] for name in names)


@pytest.mark.parametrize("seed", range(36))
def test_random_layouts_share_no_ground_or_content(seed):
    rng = np.random.default_rng(seed)
    stride = (16, 24, 32, 40)[seed % 4]
    crs_list = [ZONE_33, CRS.from_epsg(32632), CRS.from_epsg(25833)][: 1 + seed % 3]
    origins = stride * np.array(list(np.ndindex(*rng.integers(7, 11, 2))))
    origins = origins[rng.random(len(origins)) < 0.9]
    date_count = rng.integers(1, 3)
    jitter = rng.choice([0, 3])
    grids = [
        make_chip(*origin + rng.uniform(-jitter, jitter, 2), crs_list[rng.integers(len(crs_list))])
        for origin in np.repeat(origins, date_count, 0)
    ]
    orbits = [
        index if rng.random() < 0.98 else rng.integers(len(grids)) for index in range(len(grids))
    ]
    mode = rng.choice(["file", "directory", "explicit"])
    items = []
    for index, grid in enumerate(grids):
        fields = {
            "file": {},
            "directory": {"group": str(index * 5 // len(grids))},
            "explicit": {"explicit_split": "test" if index < len(grids) / 3 else None},
        }
        items.append(make_item(index, grid, orbits[index], **fields[mode]))
    splits = split_items(items, SplitOptions(0.15, 0.15, seed), Lineage())
    hulls = np.array(list(map(compute_pixel_centers_hull, grids)))
    assert all(splits.values())
    for first, second in itertools.combinations(splits.values(), 2):
        assert not shapely.intersects(hulls[first][:, None], hulls[second]).any()
        assert not {orbits[index] for index in first} & {orbits[index] for index in second}


def test_adjacent_chips_of_several_dates_are_all_used():
    grids = [make_chip(CHIP_SIZE * x, CHIP_SIZE * y) for x, y in np.ndindex(5, 4)] * 3
    splits = split_items(list(itertools.starmap(make_item, enumerate(grids))), OPTIONS, Lineage())
    assert [len(indices) for indices in splits.values()] == [42, 9, 9]
    assert sum(len({index % 20 for index in indices}) for indices in splits.values()) == 20


def test_one_footprint_is_rejected_with_an_option_that_works():
    items = [make_item(index, make_chip(0, 0)) for index in range(20)]
    with pytest.raises(InputError, match=r"--data\.check_leaks false"):
        split_items(items, OPTIONS, Lineage())
    assert len(split_items(items, SplitOptions(0.15, 0.15, 0, False), Lineage())["test"]) == 3


def test_ancestor_ground_and_rotated_content_are_not_unseen():
    footprint = make_chip(0, 0).compute_footprint()
    lineage = Lineage().extend("train", [], [footprint]).extend("val", ["orbit3"], [])
    lineage = Lineage.from_json(lineage.without_test().to_json())
    grids = [make_chip(16, 16, CRS.from_epsg(32632)), make_chip(-CHIP_SIZE, 0), None, None]
    items = list(itertools.starmap(make_item, enumerate(grids)))
    assert sorted(select_unseen_items(items, {}, lineage, OPTIONS)["test"]) == [1, 2]

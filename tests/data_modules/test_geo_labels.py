from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.warp
import shapely
from geo_helpers import (
    EAST,
    NORTH,
    UTM,
    make_blocks,
    make_box,
    make_point,
    write_geotiff,
    write_vector,
)
from helpers import write_tiff
from orthophoto_helpers import (
    BUILDINGS,
    COORDINATES,
    IS_BUILDING,
    SIZE,
    collect_labels,
    load_data,
    write_sparse_polygons,
)
from orthophoto_helpers import write_inputs as write_inputs
from pyproj import Transformer

from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.errors import InputError

pytestmark = pytest.mark.usefixtures("write_inputs")


def test_single_class_polygons_in_another_crs_get_a_background(caplog):
    data = load_data()
    assert (data.info.classes, data.info.mask_values) == (["background", "buildings"], [0, 1])
    assert "outside the polygons is background" in caplog.text
    for split in ("train", "val", "test"):
        labels = collect_labels(data, split)
        assert (labels == IS_BUILDING)[labels != IGNORE_INDEX].all() and (labels == 1).any()


def test_outside_option_overrides_the_rule():
    path = write_sparse_polygons()[0]
    info = load_data(labels=path, label_field="name", outside="background").info
    assert info.classes == ["background", "forest", "sand", "water"]
    with pytest.raises(InputError, match="holds one class"):
        load_data(outside="unlabelled")


def test_integer_field_gives_the_map_values_and_a_name_field_their_names():
    boxes = write_sparse_polygons()[1]
    write_vector("a.shp", boxes, code=[40, 7] * 12 + [7], name=["lake", "crop"] * 12 + ["crop"])
    for field in ("code", "NAME"):
        info = load_data(labels="a.shp", label_field=field).info
        assert (info.classes, info.mask_values) == (["crop", "lake"], [7, 40])


def test_invalid_features_are_repaired_and_unusable_ones_counted(caplog):
    corners = [(0, 0), (20, 20), (20, 0), (0, 20)]
    bow_tie = shapely.Polygon([make_point(100 + x, 160 + y) for x, y in corners])
    extra = [bow_tie, shapely.Polygon(), None, make_box(900, 0, 910, 9), make_box(30, 30, 40, 40)]
    names = ["a", "b"] * 32 + ["a", "a", "a", "a", None]
    data = load_data(
        labels=write_vector("a.gpkg", BUILDINGS + extra, name=names), label_field="name"
    )
    for message in (
        "1 of 69 features are invalid",
        "2 of 69 features are empty",
        "1 feature(s) have no name",
        "1 feature(s) lie outside",
    ):
        assert message in caplog.text
    labels = data.ground.sites[0].labels.read()
    assert labels[170, 102] == labels[170, 117] == 0 and labels[38, 38] == IGNORE_INDEX


def test_points_label_their_pixels():
    points = [make_point(x + 0.2, y + 0.9) for x in range(5, SIZE, 20) for y in range(5, SIZE, 20)]
    data = load_data(labels=write_vector("a.gpkg", points, id=[1, 2] * 50), label_field="id")
    labels = data.ground.sites[0].labels.read()
    assert (labels != IGNORE_INDEX).sum() == 100 and (labels[5, 5], labels[25, 5]) == (0, 1)


def test_label_raster_in_another_crs_and_resolution():
    labels = np.array([10, 20, 80], np.uint8)[make_blocks((SIZE, SIZE), block_size=32)]
    warped, transform = rasterio.warp.reproject(
        labels.repeat(2, 0).repeat(2, 1), src_crs=UTM, dst_crs="EPSG:4326", dst_nodata=0,
        src_transform=rasterio.Affine(0.5, 0, EAST, 0, -0.5, NORTH),
    )  # fmt: skip
    write_tiff("labels.tif", warped, crs="EPSG:4326", transform=transform, nodata=0)
    data = load_data(labels="labels.tif")
    assert data.info.mask_values == [10, 20, 80]
    assert (
        np.array([10, 20, 80] + [0] * 253)[data.ground.sites[0].labels.read()] == labels
    ).mean() > 0.97


def test_a_named_class_with_the_id_0_is_not_the_background():
    write_vector("labels.gpkg", BUILDINGS, name=["roof", "road"] * 32, code=[0, 1] * 32)
    info = load_data(labels="labels.gpkg", label_field="name", outside="background").info
    assert (info.classes, info.mask_values) == (["roof", "road", "background"], [0, 1, 2])


def write_site(path, crs, longitude, latitude):
    """Write an image centered on a point, and return its buildings in longitude and latitude."""
    to_degrees = Transformer.from_crs(crs, 4326, always_xy=True)
    x, y = to_degrees.transform(longitude, latitude, direction="INVERSE")
    left, top = round(x) - SIZE // 2, round(y) + SIZE // 2
    with rasterio.open(write_geotiff(path, COORDINATES), "r+") as dataset:
        dataset.crs = crs
        dataset.transform = rasterio.Affine(1, 0, left, 0, -1, top)
    shift = np.array([left - EAST, top - NORTH])
    buildings = shapely.transform(BUILDINGS, lambda points: points + shift)
    return list(shapely.transform(buildings, to_degrees.transform, interleaved=False))


@pytest.mark.parametrize(
    "sites",
    [
        [("EPSG:32760", 180, -16.8)],
        [("EPSG:3031", 0, -90)],
        [("EPSG:32633", 15, 54), ("EPSG:32618", -75, 4)],
    ],
    ids=["antimeridian", "pole", "distant"],
)
def test_labels_in_degrees_reach_sites_anywhere(sites):
    buildings = [x for i, site in enumerate(sites) for x in write_site(f"sites/{i}.tif", *site)]
    collection = shapely.to_geojson(shapely.GeometryCollection(buildings))
    Path("roofs.geojson").write_text(collection)
    data = load_data("sites", "roofs.geojson")
    for site in data.ground.sites:
        assert (site.labels.read() == IS_BUILDING).mean() > 0.999
    data.write_split(Path())
    assert set(pyogrio.raw.read("split.gpkg")[3][0]) == {"train", "val", "test"}

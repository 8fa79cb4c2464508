import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.warp
import torch
from geo_helpers import (
    EAST,
    NORTH,
    UTM,
    make_blocks,
    make_box,
    write_geotiff,
    write_vector,
)
from helpers import write_tiff
from orthophoto_helpers import (
    BUILDINGS,
    COORDINATES,
    ROWS,
    SIZE,
    load_data,
    write_sparse_polygons,
)
from orthophoto_helpers import write_inputs as write_inputs

from lit_rotinv.errors import InputError

pytestmark = pytest.mark.usefixtures("write_inputs")


def test_chips_and_a_vrt_give_the_batches_of_the_whole_raster():
    sources = ""
    for top, left in [(0, 0), (0, 96), (96, 0), (96, 96)]:
        write_geotiff(
            f"chips/{top}_{left}.tif", COORDINATES[:, top:, left:][:, :96, :96], top, left
        )
        sources += (
            '<SimpleSource><SourceFilename relativeToVRT="1">'
            f"chips/{top}_{left}.tif</SourceFilename>"
            '<SourceBand>{0}</SourceBand><SrcRect xOff="0" yOff="0" xSize="96" ySize="96"/>'
            f'<DstRect xOff="{left}" yOff="{top}" xSize="96" ySize="96"/></SimpleSource>'
        )
    bands = "".join(
        f'<VRTRasterBand dataType="UInt16">{sources.format(b)}</VRTRasterBand>' for b in (1, 2, 3)
    )
    Path("mosaic.vrt").write_text(
        f'<VRTDataset rasterXSize="192" rasterYSize="192"><SRS>{UTM}</SRS>'
        f"<GeoTransform>{EAST},1,0,{NORTH},0,-1</GeoTransform>{bands}</VRTDataset>"
    )
    expected = load_data().get_training_batch(0, 0, 0, 1)
    for images in ("chips", "chips/*.tif", "mosaic.vrt"):
        torch.testing.assert_close(load_data(images).get_training_batch(0, 0, 0, 1), expected)


def test_band_files_of_mixed_types_and_resolutions_are_stacked_in_natural_order():
    write_geotiff("s_B2.tif", COORDINATES[:1])
    write_geotiff("s_B10.tif", np.full((1, 96, 96), 0.25, np.float32), pixel_size=2)
    write_geotiff("s_B3.tif", COORDINATES[1:2].astype(np.uint8))
    data = load_data("s_B*.tif", stack_bands=True)
    assert data.info.band_names == ["b2", "b3", "b10"]
    expected = np.concatenate([COORDINATES[:2], np.full((1, SIZE, SIZE), 0.25)])
    np.testing.assert_allclose(data.ground.sites[0].images[0].read(), expected)


def test_distant_images_keep_their_own_grids():
    write_geotiff("sites/a.tif", COORDINATES)
    transform = rasterio.Affine(1, 0, 3e5, 0, -1, 1e6)
    write_tiff("sites/b.tif", COORDINATES, crs="EPSG:32610", transform=transform)
    data = load_data("sites")
    assert [(site.grid.size, site.grid.crs.to_epsg()) for site in data.ground.sites] == [
        ((SIZE, SIZE), 32633),
        ((SIZE, SIZE), 32610),
    ]


def write_without_crs():
    with pytest.warns(UserWarning, match="crs"):
        return {"labels": write_vector("a.shp", BUILDINGS, None)}


def write_projected_geojson():
    features = [{"type": "Feature", "properties": {}, "geometry": BUILDINGS[0].__geo_interface__}]
    Path("a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return {"labels": "a.geojson"}


def write_two_layers():
    for layer in ("roofs", "roads"):
        write_vector("a.gpkg", BUILDINGS, layer=layer)
    assert load_data(labels="a.gpkg:roads").info.classes == ["background", "roads"]
    return {"labels": "a.gpkg"}


def write_distant_band():
    write_geotiff("B1.tif", COORDINATES[:1])
    write_geotiff("B2.tif", COORDINATES[:1], left=5000)
    return {"images": "B?.tif", "stack_bands": True}


@pytest.mark.parametrize(
    ("write_options", "message"),
    [
        (
            lambda: {"labels": write_vector("a.gpkg", [make_box(900, 0, 950, 9)])},
            "a.gpkg: no feature overlaps",
        ),
        (
            lambda: {"labels": write_geotiff("a.tif", make_blocks((9, 9))[None], 900)},
            "a.tif: does not overlap",
        ),
        (write_without_crs, "a.shp: has no CRS"),
        (write_projected_geojson, "a.geojson: its bounds .* are not longitude and latitude"),
        (lambda: {"images": write_tiff("a.tif", COORDINATES)}, "a.tif: has no CRS"),
        (
            lambda: {"labels": write_sparse_polygons()[0], "label_field": "nmae"},
            "fields.gpkg: has no field 'nmae'. Did you mean 'name'",
        ),
        (
            lambda: {
                "labels": write_vector("a.gpkg", BUILDINGS[:2], name=["Water", "water"]),
                "label_field": "name",
            },
            "a.gpkg: .* both",
        ),
        (write_two_layers, "a.gpkg: has the layers roofs, roads"),
        (write_distant_band, "B2.tif: covers other ground than B1.tif"),
        (
            lambda: {"images": write_geotiff("a.tif", COORDINATES * (ROWS > 20))},
            "a.tif: has a border of zeros",
        ),
        (
            lambda: {"aoi": write_vector("a.gpkg", [make_box(900, 0, 950, 9)])},
            "a.gpkg: no feature overlaps",
        ),
    ],
)
def test_invalid_input_names_the_file_and_the_cause(write_options, message):
    options = write_options()
    with pytest.raises(InputError, match=message):
        load_data(**options)


def test_a_date_that_lacks_a_band_is_rejected():
    for name in ("may/B2", "may/B3", "may/B4", "june/B2", "june/B3"):
        write_geotiff(f"dates/{name}.tif", COORDINATES[:1])
    with pytest.raises(InputError, match="june: has 2 band"):
        load_data("dates", stack_bands=True)

import socket

import numpy as np
import pytest
from helpers import write_image, write_tiff
from PIL import Image

from lit_rotinv.errors import InputError
from lit_rotinv.io.raster import Raster

RGB = np.random.default_rng(0).integers(1, 255, (12, 20, 3), np.uint8)


def write_vrt(path, source):
    path.write_text(
        '<VRTDataset rasterXSize="20" rasterYSize="12"><VRTRasterBand band="1" dataType="Byte">'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource>'
        "</VRTRasterBand></VRTDataset>"
    )
    return path


@pytest.fixture
def loopback_url():
    """The URL of a listening socket. The test fails if anything has connected to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/a.tif"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("suffix", ["avif", "jp2", "jfif", "webp", "bmp", "ppm", "tga", "gif"])
def test_other_formats_agree_with_pillow(tmp_path, suffix):
    path = write_image(
        tmp_path / f"a.{suffix}", RGB, **{"subsampling": 0} if suffix == "jfif" else {}
    )
    expected = np.asarray(Image.open(path).convert("RGB"))
    np.testing.assert_allclose(Raster(path).read().transpose(1, 2, 0), expected, atol=2)


def test_tiff_pages_of_equal_size_are_bands(tmp_path):
    pages = [Image.fromarray(RGB[..., band]) for band in (1, 2)]
    path = write_image(tmp_path / "a.tif", RGB[..., 0], save_all=True, append_images=pages)
    np.testing.assert_array_equal(Raster(path).read().transpose(1, 2, 0), RGB)
    pages[1] = pages[1].crop((0, 0, 7, 5))
    write_image(path, RGB[..., 0], save_all=True, append_images=pages)
    with pytest.raises(InputError, match="page 3 is 7×5"):
        Raster(path)


def test_open_reads_vrt_of_local_files(tmp_path):
    write_tiff(tmp_path / "a.tif", RGB[None, ..., 0])
    write_vrt(tmp_path / "inner.vrt", "a.tif")
    path = write_vrt(tmp_path / "outer.vrt", "inner.vrt")
    np.testing.assert_array_equal(Raster(path).read()[0], RGB[..., 0])


def test_open_rejects_vrt_with_tif_extension(tmp_path, loopback_url):
    write_vrt(tmp_path / "a.tif", f"/vsicurl/{loopback_url}")
    for path in (tmp_path / "a.tif", write_vrt(tmp_path / "b.vrt", "a.tif")):
        with pytest.raises(InputError, match=r"a\.tif: not a readable image"):
            Raster(path)


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
def test_open_rejects_vrt_with_url(tmp_path, loopback_url, prefix):
    inner = write_vrt(tmp_path / "inner.vrt", prefix + loopback_url)
    for path in (inner, write_vrt(tmp_path / "outer.vrt", "inner.vrt")):
        with pytest.raises(InputError, match="is not an existing local file"):
            Raster(path)


def test_open_rejects_recursive_vrt(tmp_path):
    with pytest.raises(InputError, match="nested more than"):
        Raster(write_vrt(tmp_path / "a.vrt", "a.vrt"))


@pytest.mark.parametrize("prefix", ["", "/vsicurl/", "/vsicurl_streaming/"])
@pytest.mark.parametrize("bypass_proxy", [False, True])
def test_mask_sidecar_with_url_opens_no_connection(
    tmp_path, monkeypatch, loopback_url, prefix, bypass_proxy
):
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1" if bypass_proxy else "")
    path = write_tiff(tmp_path / "a.tif", RGB[None, ..., 0])
    sidecar = write_vrt(tmp_path / "a.tif.msk", prefix + loopback_url)
    flags = '<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
    sidecar.write_text(sidecar.read_text().replace("<VRTRasterBand", f"{flags}<VRTRasterBand"))
    with pytest.raises(InputError, match=r"a\.tif\.msk: not a readable TIFF"):
        Raster(path).read()


def test_overview_tag_with_url_opens_no_connection(tmp_path, monkeypatch, loopback_url):
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = write_tiff(tmp_path / "a.tif", RGB[None, ..., 0])
    (tmp_path / "a.tif.aux.xml").write_text(
        f'<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{loopback_url}</MDI>'
        "</Metadata></PAMDataset>"
    )
    with pytest.raises(InputError, match="names the external overview file"):
        Raster(path)


def test_external_tiff_overviews_are_accepted(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB[None, ..., 0])
    write_tiff(tmp_path / "a.tif.ovr", RGB[None, ::2, ::2, 0])
    np.testing.assert_array_equal(Raster(path).read()[0], RGB[..., 0])

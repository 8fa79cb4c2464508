import struct
import zlib

import cv2
import numpy as np
import pytest
import rasterio
from helpers import write_image, write_tiff
from PIL import Image, ImageOps
from rasterio import Affine

from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Window
from lit_rotinv.io.raster import Raster, ReadOptions

RGB = np.random.default_rng(0).integers(1, 255, (12, 20, 3), np.uint8)
BANDS = RGB.transpose(2, 0, 1)


def read_pixels(path, window=None, **options):
    return Raster(path, ReadOptions(**options)).read(window).transpose(1, 2, 0)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_agrees_with_pillow(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(tmp_path / f"photo.{suffix}", RGB, exif=exif, subsampling=0)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_allclose(read_pixels(path), expected, atol=2)
    np.testing.assert_allclose(read_pixels(path, Window(1, 2, 5, 7)), expected[1:6, 2:9], atol=2)


def test_bit_depths_and_palettes_keep_their_values(tmp_path):
    deep = RGB.astype(np.uint16) * 201
    cv2.imwrite(str(tmp_path / "deep.png"), deep[..., ::-1])
    np.testing.assert_array_equal(read_pixels(tmp_path / "deep.png"), deep)
    Image.fromarray(RGB).quantize(16).save(tmp_path / "palette.png")
    expected = Image.open(tmp_path / "palette.png").convert("RGB")
    np.testing.assert_array_equal(read_pixels(tmp_path / "palette.png"), expected)
    np.testing.assert_array_equal(read_pixels(tmp_path / "palette.png", offset=3), expected)
    floats = np.random.default_rng(0).random((6, 5, 7), np.float32)
    path = write_tiff(tmp_path / "six.tif", floats)
    np.testing.assert_array_equal(read_pixels(path), floats.transpose(1, 2, 0))


def test_transparency_and_nodata_become_nan(tmp_path):
    alpha = np.full((12, 20, 1), 255, np.uint8)
    alpha[:2] = 0
    pixels = read_pixels(write_image(tmp_path / "a.png", np.concatenate([RGB, alpha], 2)))
    assert pixels.shape[2] == 3 and np.isnan(pixels[:2]).all() and (pixels[2:] == RGB[2:]).all()
    bands = BANDS.copy()
    bands[:, 0] = 0
    bands[0, 1] = 0
    pixels = read_pixels(write_tiff(tmp_path / "b.tif", bands, nodata=0))
    assert np.isnan(pixels[0]).all() and not np.isnan(pixels[1:]).any()


@pytest.mark.parametrize("key", [(255, 0, 255), (7, 8, 9)])
def test_png_color_key_masks_only_that_color(tmp_path, key):
    image = RGB.copy()
    image[0] = key
    image[1] = key[0]
    image[2, :, :2] = key[:2]
    invalid = np.isnan(read_pixels(write_image(tmp_path / "a.png", image, transparency=key)))
    assert invalid[0].all() and not invalid[1:].any()


def test_transparent_palette_entries_become_nan(tmp_path):
    indices = RGB[..., 0] % 4
    image = Image.fromarray(indices)
    image.putpalette(range(12))
    image.save(tmp_path / "a.png", transparency=bytes([255, 0, 0, 255]))
    invalid = np.isnan(read_pixels(tmp_path / "a.png")[..., 0])
    np.testing.assert_array_equal(invalid, np.isin(indices, (1, 2)))


def test_rounded_nodata_tag_matches_the_float32_minimum(tmp_path):
    bands = BANDS.astype(np.float32)
    bands[:, :3] = np.finfo(np.float32).min
    invalid = np.isnan(read_pixels(write_tiff(tmp_path / "a.tif", bands, nodata=-3.40282e38)))
    assert invalid[:3].all() and not invalid[3:].any()


@pytest.mark.parametrize(
    ("dtype", "fill_value", "text"),
    [
        ("int16", -9999, "-9999"),
        ("int16", -32768, "-32768"),
        ("uint16", 65535, "65535"),
        ("int32", -(2**31), "-2.14748365e+09"),
        ("float32", np.finfo(np.float32).min, "-3.40282347e+38"),
        ("float32", 9.96921e36, "9.96920997e+36"),
    ],
)
def test_untagged_fill_value_is_rejected_with_an_option_that_works(
    tmp_path, dtype, fill_value, text
):
    bands = BANDS.astype(dtype)
    bands[:, :3] = fill_value
    path = write_tiff(tmp_path / "a.tif", bands)
    with pytest.raises(InputError) as error:
        read_pixels(path)
    assert f"--data.nodata={text} (fit) or --nodata={text}" in str(error.value)
    pixels = read_pixels(path, nodata=float(text))
    assert np.isnan(pixels[:3]).all() and (pixels[3:] == RGB[3:]).all()
    assert not np.isnan(read_pixels(path, nodata=np.nan)).any()


def test_offset_option_applies_only_to_untagged_files(tmp_path):
    path = write_tiff(tmp_path / "a.tif", BANDS)
    np.testing.assert_array_equal(read_pixels(path, offset=-1000), RGB - 1000.0)
    with rasterio.open(path, "r+") as file:
        file.scales = [0.5] * 3
    np.testing.assert_array_equal(read_pixels(path, offset=-1000), RGB / 2)
    np.testing.assert_array_equal(read_pixels(path, apply_scale_tags=False), RGB)


@pytest.mark.parametrize("seed", range(70))
def test_random_rasters_agree_with_rasterio(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype = ["uint8", "int8", "uint16", "int16", "int32", "float32", "float64"][seed % 7]
    count = int(rng.choice([1, 2, 3, 5]))
    bands = rng.integers(1, 100, (count, *rng.integers(8, 40, 2))).astype(dtype)
    candidates = {"u": [0, 7, 255], "i": [0, 7, -128], "f": [0, -9999, 0.1, np.nan]}
    nodata = rng.choice(candidates[bands.dtype.kind]) if rng.random() < 0.7 else None
    if nodata is not None:
        bands[:, rng.random(bands.shape[1:]) < 0.2] = nodata
    path = write_tiff(tmp_path / "a.tif", bands, 10, nodata=nodata, compress="deflate")
    is_valid = rng.random(bands.shape[1:]) < 0.8 if rng.random() < 0.4 else None
    with rasterio.open(path, "r+") as file:
        if rng.random() < 0.6:
            file.scales = rng.uniform(1e-4, 3, count)
            file.offsets = rng.uniform(-1000, 10, count)
    selected = (rng.permutation(count)[: rng.integers(1, count + 1)] + 1).tolist()
    with rasterio.open(path) as file:
        expected = file.read(selected, masked=True).astype(float).filled(np.nan).transpose(1, 2, 0)
        indices = np.array(selected) - 1
        expected = expected * np.array(file.scales)[indices] + np.array(file.offsets)[indices]
    expected[np.isnan(expected).any(2)] = np.nan
    if is_valid is not None:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=seed % 2 == 0), rasterio.open(path, "r+") as file:
            file.write_mask(is_valid)
        expected[~is_valid] = np.nan
    top, left = rng.integers(-3, 6, 2).tolist()
    padded = np.pad(expected, ((3, 30), (3, 30), (0, 0)), constant_values=np.nan)
    actual = read_pixels(path, Window(top, left, 25, 20), bands=selected)
    np.testing.assert_allclose(actual, padded[top + 3 :, left + 3 :][:25, :20], 1e-6)
    raster = Raster(path, ReadOptions(selected))
    validity = raster.read_validity(raster.grid.window)
    np.testing.assert_array_equal(validity, ~np.isnan(expected[..., 0]))


def test_near_infrared_tagged_as_alpha_is_not_dropped_silently(tmp_path):
    bands = np.random.default_rng(0).integers(0, 255, (4, 9, 9), np.uint8)
    path = write_tiff(tmp_path / "rgbn.tif", bands)
    with pytest.raises(InputError, match="band 4 is tagged as alpha"):
        read_pixels(path)
    assert read_pixels(path, bands=[1, 2, 3, 4]).shape == (9, 9, 4)
    assert not np.isnan(read_pixels(path, bands=[1, 2, 3])).any()


def test_bands_are_selected_by_name_or_number(tmp_path):
    path = write_tiff(tmp_path / "a.tif", BANDS, names=["B02", "B03", "B8A"])
    np.testing.assert_array_equal(read_pixels(path, bands=["b8a", "1", 2]), RGB[..., [2, 0, 1]])
    with pytest.raises(InputError, match="has no band 'B04'; its bands are b02, b03, b8a"):
        read_pixels(path, bands=["B04"])


def test_header_beyond_the_limit_is_rejected_without_decoding(tmp_path):
    content = write_image(tmp_path / "huge.png", RGB).read_bytes()
    header = b"IHDR" + struct.pack(">II", 90_000, 90_000) + content[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "huge.png").write_bytes(content[:12] + header + checksum + content[33:])
    with pytest.raises(InputError, match=r"huge.png: its header declares 90000×90000"):
        read_pixels(tmp_path / "huge.png")


@pytest.mark.parametrize("marker", [b"\xff\xdb", b"\xff\xda", b"\xff\xd9"])
def test_jpeg_padding_is_read(tmp_path, marker):
    path = write_image(tmp_path / "a.jpg", RGB)
    expected = read_pixels(path)
    path.write_bytes(path.read_bytes().replace(marker, bytes(20) + marker, 1))
    np.testing.assert_array_equal(read_pixels(path), expected)


@pytest.mark.parametrize(
    "suffix", ["jpg", "padded.jpg", "png", "tif", "webp", "avif", "jp2", "bmp"]
)
def test_truncated_file_is_rejected(tmp_path, suffix):
    image = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    path = write_image(tmp_path / f"a.{suffix}", image)
    content = path.read_bytes()
    if suffix == "padded.jpg":
        content = content.replace(b"\xff\xdb", bytes(20) + b"\xff\xdb", 1)
    path.write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(InputError, match=f"a.{suffix}: (corrupt|not a readable)"):
        read_pixels(path)


@pytest.mark.parametrize(
    ("crs", "size", "north"), [("EPSG:3857", 20, 8_399_738), ("EPSG:4326", 1.27e-4, 60)]
)
def test_pixel_size_is_measured_on_the_ground(tmp_path, crs, size, north):
    transform = Affine(size, 0, 0, 0, -size, north)
    path = write_tiff(tmp_path / "sixty_north.tif", BANDS, crs=crs, transform=transform)
    assert Raster(path).grid.pixel_size == pytest.approx(10, rel=0.01)

import os

import numpy as np
import pytest
from helpers import write_image, write_tiff
from pair_helpers import COLORS, LABELS, make_image, read_all_labels, write_pairs, write_tiles

from data_modules.scenes.folder import MaskFolder
from lit_rotinv.datasets import cache
from lit_rotinv.datasets.info import IGNORE_INDEX


def test_scene_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    trained = MaskFolder(write_tiles(tmp_path))
    info = trained.info
    decoded = []
    decode_pair = cache._decode_pair
    monkeypatch.setattr(
        cache,
        "_decode_pair",
        lambda image, *rest: decoded.append(image.path) or decode_pair(image, *rest),
    )
    evaluated = MaskFolder(tmp_path)
    evaluated.configure_for_evaluation(info, trained.split, trained.lineage)
    evaluated.load()
    assert MaskFolder(tmp_path).info == info and not decoded
    path = tmp_path / "Tile 3/masks/image_part_1.png"
    status = path.stat()
    write_image(path, COLORS[1 - LABELS])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert MaskFolder(tmp_path).info.fingerprint != info.fingerprint
    assert decoded == [tmp_path / "Tile 3/images/image_part_1.png"]


@pytest.mark.parametrize("directory", ["images", "masks"])
def test_changed_sidecar_invalidates_the_entry(tmp_path, directory):
    mask = LABELS + (np.arange(48)[:, None] // 40 * 2).astype(np.uint8)
    write_pairs(tmp_path, mask=mask)
    for index in range(3):
        image = np.where(mask == 2, 2, make_image(index)[..., 1] | 4)
        write_image(tmp_path / f"images/{index}.png", image)
    for nodata in (None, 2, 3, None):
        for index in range(3):
            path = tmp_path / directory / f"{index}.png.aux.xml"
            path.unlink(missing_ok=True)
            if nodata:
                path.write_text(
                    f'<PAMDataset><PAMRasterBand band="1"><NoDataValue>{nodata}</NoDataValue>'
                    "</PAMRasterBand></PAMDataset>"
                )
        for labels in read_all_labels(MaskFolder(tmp_path)):
            np.testing.assert_array_equal(labels == IGNORE_INDEX, (mask == 2) & (nodata == 2))


def test_changed_vrt_source_changes_the_fingerprint(tmp_path):
    root = write_pairs(tmp_path / "data")
    source = write_tiff(tmp_path / "source.tif", LABELS[None])
    (root / "masks/0.png").unlink()
    (root / "masks/0.vrt").write_text(
        '<VRTDataset rasterXSize="40" rasterYSize="48"><VRTRasterBand band="1" dataType="Byte">'
        f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    fingerprint = MaskFolder(root).info.fingerprint
    write_tiff(source, 1 - LABELS[None])
    data = MaskFolder(root)
    assert data.info.fingerprint != fingerprint
    assert sum((labels == 1 - LABELS).all() for labels in read_all_labels(data)) == 1


@pytest.mark.parametrize("name", ["image.npy", "mask.npy", "scene.json"])
def test_truncated_entry_is_rebuilt(tmp_path, name):
    options = {"root": write_pairs(tmp_path / "data"), "cache_dir": tmp_path / "cache"}
    data = MaskFolder(**options)
    _ = data.info
    expected = data.get_evaluation_batch("test", range(1))
    paths = list((tmp_path / "cache").rglob(name))
    assert len(paths) == 3
    for path in paths:
        os.truncate(path, 200)
    rebuilt = MaskFolder(**options)
    assert rebuilt.info == data.info
    np.testing.assert_array_equal(
        rebuilt.get_evaluation_batch("test", range(1)).images, expected.images
    )
    np.testing.assert_array_equal(read_all_labels(rebuilt), [LABELS] * 3)

import os

import numpy as np
import pytest
from helpers import write_image, write_tiff

from lit_rotinv.errors import InputError
from lit_rotinv.io.listing import find_images
from lit_rotinv.io.raster import Raster

IMAGE = np.zeros((4, 4, 3), np.uint8)


def test_images_are_listed_and_other_files_are_reported(tmp_path, caplog):
    images = [write_image(tmp_path / name, IMAGE) for name in ("a.avif", "b.JFIF", "c.jp2")]
    images += [write_tiff(tmp_path / name, IMAGE.T) for name in ("d.geotiff", "e")]
    for name in ("b.jgw", "d.geotiff.aux.xml", "d.geotiff.ovr", ".hidden.png", "notes.docx"):
        (tmp_path / name).write_text("text")
    assert find_images(tmp_path) == images
    assert "Left out 1 file(s)" in caplog.text and "notes.docx" in caplog.text
    assert find_images(tmp_path / "[ab].*") == images[:2]


def test_dangling_link_is_reported_by_name(tmp_path):
    (tmp_path / "forest").symlink_to(tmp_path / "unmounted")
    (path,) = find_images(tmp_path)
    with pytest.raises(InputError, match="forest: a symbolic link without a target"):
        Raster(path)


def test_linked_directory_is_followed_once(tmp_path, caplog):
    write_image(tmp_path / "elsewhere/a.png", IMAGE)
    (tmp_path / "root").mkdir()
    (tmp_path / "root/forest").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/loop").symlink_to(tmp_path / "root")
    assert find_images(tmp_path / "root") == [tmp_path / "root/forest/a.png"]
    assert "loop, the same directory as" in caplog.text


def test_unreadable_directory_is_reported_by_name(tmp_path, monkeypatch):
    for name in ("forest", "water"):
        write_image(tmp_path / name / "a.png", IMAGE)
    scandir = os.scandir

    # File modes do not restrict the root user.
    def scan_directory(path):
        if path == str(tmp_path / "water"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    with pytest.raises(InputError, match=r"water: unreadable directory \(Permission denied"):
        find_images(tmp_path)

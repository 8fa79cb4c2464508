import errno

import pytest

from lit_rotinv.io.atomic import atomic_path


def test_failed_write_keeps_the_previous_file_and_names_it(tmp_path):
    path = tmp_path / "map.tif"
    path.write_text("previous")
    with pytest.raises(OSError, match=r"map\.tif"), atomic_path(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"

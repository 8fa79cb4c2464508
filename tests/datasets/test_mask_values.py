from pathlib import Path

import numpy as np
import pytest
from helpers import write_image, write_tiff
from PIL import Image

from lit_rotinv.datasets.classes import ClassTable, MaskValue
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.mask_values import resolve_classes
from lit_rotinv.datasets.masks import MaskSource, MaskSummary, count_keys
from lit_rotinv.errors import InputError
from lit_rotinv.io.raster import Raster


def make_summary(counts):
    return MaskSummary(
        Path("mask.png"), [MaskValue(v, None) for v in counts], list(counts.values()), []
    )


def read_summary(path):
    source = MaskSource(Raster(path))
    return source.summarize(count_keys(source.read()))


def write_palette_mask(path):
    mask = Image.fromarray(np.array([[0, 1, 2, 255]], np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [9] * 756 + [224, 224, 192])
    mask.save(path)
    return path


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 255], [0, 255]),
        ([0, 128, 255], [0, 128, 255]),
        ([0, 85, 170, 255], [0, 85, 170, 255]),
        ([10, 20, 80], [10, 20, 80]),
        ([-1, 0, 1], [-1, 0, 1]),
        ([0, 1, 255], [0, 1]),
        ([1, 2, 3, 255], [1, 2, 3]),
        ([-1, 0, 1, 2], [0, 1, 2]),
        ([-100, 0, 1], [0, 1]),
        ([-100, 0, 255], [0, 255]),
    ],
)
def test_discovered_classes_keep_their_values(tmp_path, values, expected):
    summary = read_summary(write_tiff(tmp_path / "mask.tif", np.array([[values]], np.int16)))
    table, (lookup,) = resolve_classes([summary], None, [])
    assert table.values == expected
    indices = [expected.index(value) if value in expected else IGNORE_INDEX for value in values]
    assert lookup[: len(values)].tolist() == indices


@pytest.mark.parametrize(
    ("masks", "table"),
    [
        ([{0: 900, 254: 1, 255: 500}], None),
        ([{0: 900, 1: 1, 255: 500}], None),
        ([{10: 900, 20: 900, 255: 500}], None),
        ([{0: 900, 1: 500}, {0: 900, 255: 500}], None),
        ([{0: 900, 1: 500}, {0: 900, 255: 500}], ClassTable.from_values([0, 1])),
    ],
)
def test_ambiguous_255_is_rejected(masks, table):
    with pytest.raises(InputError, match="255 may be a class or may mean unlabelled"):
        resolve_classes(list(map(make_summary, masks)), table, [])


def test_binary_table_keeps_the_foreground_next_to_void():
    mask = make_summary({-100: 9, 0: 9, 255: 9})
    _, (lookup,) = resolve_classes([mask], ClassTable.from_values([0, 1]), [])
    assert lookup[:3].tolist() == [IGNORE_INDEX, 0, 1]


def test_palette_keeps_its_indices_and_255_is_void(tmp_path):
    table, (lookup,) = resolve_classes(
        [read_summary(write_palette_mask(tmp_path / "a.png"))], None, []
    )
    assert table.values == [0, 1, 2] and table.colors == [(0, 0, 0), (128, 0, 0), (0, 128, 0)]
    assert lookup[:4].tolist() == [0, 1, 2, IGNORE_INDEX]


def test_rgb_white_is_a_class_next_to_palette_void(tmp_path):
    rgb = np.array([[(128, 0, 0), (255, 255, 255)]], np.uint8)
    paths = [write_palette_mask(tmp_path / "a.png"), write_image(tmp_path / "b.png", rgb)]
    table, lookups = resolve_classes(list(map(read_summary, paths)), None, [])
    assert table.names == ["#000000", "#008000", "#800000", "#FFFFFF"]
    assert lookups[0][:4].tolist() == [0, 2, 1, IGNORE_INDEX] and lookups[1][:2].tolist() == [2, 3]

import os

import numpy as np
import pytest
from helpers import write_image
from pair_helpers import COLOR_MASK, make_image

from data_modules.scenes.deepglobe import DeepGlobe
from data_modules.scenes.synthetic import SyntheticScenes
from lit_rotinv.errors import InputError


@pytest.fixture
def kaggle_root(tmp_path):
    data = SyntheticScenes(scenes=8, scene_size=64, root=tmp_path)
    assert data.info.name == "synthetic_scenes"
    write_image(data.root / "valid/99_sat.jpg", make_image(0))
    return data.root


def test_deepglobe_thresholds_masks_ignores_red_and_scales(kaggle_root):
    mask = np.full((64, 64, 3), (3, 250, 240), np.uint8)
    mask[:16], mask[48:] = (255, 0, 0), (200, 200, 100)
    for path in kaggle_root.glob("train/*_mask.png"):
        write_image(path, mask)
    info = DeepGlobe(kaggle_root, scale=0.5, crop_size=32).info
    assert info.sizes == {"train": 6, "val": 1, "test": 1} and info.scored_indices == list(range(6))
    assert info.class_counts == [6 * 16 * 32, 6 * 8 * 32, 0, 0, 0, 0, 0]


def test_scene_lists_decide_the_split(kaggle_root):
    lists = {
        "train_list": "0_sat.jpg\r\n1\r\n\r\n",
        "val_list": "train/2_sat.jpg",
        "test_list": "\ufeff5_mask.png",
    }
    for name, text in lists.items():
        (kaggle_root / name).write_bytes(text.encode())
    data = DeepGlobe(kaggle_root, **{name: kaggle_root / name for name in lists})
    assert data.info.sizes["train"] == 2 and list(data.split["test"]) == ["5_sat.jpg"]
    with pytest.raises(InputError, match="is also in the train list"):
        DeepGlobe(
            kaggle_root, train_list=kaggle_root / "val_list", test_list=kaggle_root / "val_list"
        ).load()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda train: (train / "3_mask.png").unlink(), "3_sat.jpg: has no mask"),
        (
            lambda train: write_image(train / "3_mask.png", COLOR_MASK),
            "3_mask.png: is 40×48 pixels",
        ),
        (lambda train: os.truncate(train / "3_sat.jpg", 1200), "3_sat.jpg: corrupt or truncated"),
    ],
)
def test_bad_scenes_are_named_before_training(kaggle_root, corrupt, message):
    corrupt(kaggle_root / "train")
    with pytest.raises(InputError, match=message):
        DeepGlobe(kaggle_root).load()


def test_missing_deepglobe_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=r"kaggle\.com"):
        DeepGlobe(tmp_path / "nothing").load()

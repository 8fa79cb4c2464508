import numpy as np
import pytest
from helpers import write_image
from pair_helpers import load_split
from PIL import Image

from data_modules.images.folder import ImageFolder
from lit_rotinv.errors import InputError


def write_classes(root, directories, count=8):
    rng = np.random.default_rng(0)
    for directory in directories:
        for index in range(count):
            write_image(
                root / directory / f"é {index}.PNG", rng.integers(0, 255, (40, 36, 3), np.uint8)
            )


def test_desktop_metadata_files_are_skipped(tmp_path):
    write_classes(tmp_path, ["forêt", "sea lake"])
    for name in (".DS_Store", "forêt/Thumbs.db", "forêt/._é 0.PNG", "__MACOSX/forêt/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"junk")
    info = ImageFolder(tmp_path).info
    assert (info.classes, info.image_size) == (["forêt", "sea lake"], 36)
    assert info.sizes == {"train": 12, "val": 2, "test": 2}


def test_split_directories_are_respected_and_copies_do_not_leak(tmp_path):
    write_classes(tmp_path, ["Train/a", "Train/b", "test/a"])
    for index in range(8):
        (tmp_path / f"test/a/copy{index}.png").write_bytes(
            (tmp_path / f"Train/a/é {index}.PNG").read_bytes()
        )
    data = ImageFolder(tmp_path)
    assert data.info.sizes["train"] == 14 and all(
        name.startswith("test/") for name in data.split["test"]
    )
    assert not set(data.split["test"].values()) & set(data.split["train"].values())


def test_a_later_test_leaves_out_what_the_run_has_seen(tmp_path):
    write_classes(tmp_path, ["a", "b"])
    first = ImageFolder(tmp_path)
    _ = first.info
    (tmp_path / next(iter(first.split["test"]))).unlink()
    write_image(tmp_path / "b/new.png", np.zeros((20, 20, 3), np.uint8))
    later = ImageFolder(tmp_path)
    later.configure_for_evaluation(first.info, first.split, first.lineage)
    assert later.info.mean == first.info.mean
    assert set(later.split["test"]) == {"b/new.png", list(first.split["test"])[1]}


def test_all_bad_images_are_named_at_once(tmp_path):
    write_classes(tmp_path, ["a", "b"])
    write_image(tmp_path / "a/grey.png", np.zeros((9, 9), np.uint8))
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/é 0.PNG").read_bytes()[:900])
    with pytest.raises(InputError, match=r"(?s)grey.png: has 1 band.*cut.png: corrupt"):
        ImageFolder(tmp_path).load()


def test_a_scene_with_a_directory_in_several_classes_stays_in_one_split(tmp_path):
    write_classes(tmp_path, [f"{label}/scene{scene}" for label in "ab" for scene in range(6)], 1)
    data = ImageFolder(tmp_path)
    assert data.info.sizes == {"train": 8, "val": 2, "test": 2}
    assert sum(len({name.split("/")[1] for name in names}) for names in data.split.values()) == 6


def test_fine_tuning_is_not_tested_on_what_the_source_run_used(tmp_path):
    write_classes(tmp_path, ["a", "b"], 20)
    first = ImageFolder(tmp_path)
    tuned = ImageFolder(tmp_path, split_seed=1)
    _ = first.info
    tuned.lineage = first.lineage
    assert tuned.info.sizes == first.info.sizes and tuned.split["test"] == first.split["test"]


@pytest.mark.parametrize(
    "names", [("training_data", "eval", "testData"), ("1_train", "2_valid", "3_test_images")]
)
def test_split_directory_names_are_not_classes(tmp_path, names):
    write_classes(tmp_path, [f"{name}/{label}" for name in names for label in "ab"], 2)
    data = ImageFolder(tmp_path)
    assert data.info.classes == ["a", "b"]
    assert [{file.split("/")[0] for file in files} for files in data.split.values()] == [
        {name} for name in names
    ]


def test_train_without_subdirectories_is_a_class(tmp_path):
    write_classes(tmp_path, ["bus", "train", "train_station"], 3)
    assert ImageFolder(tmp_path).info.classes == ["bus", "train", "train_station"]


def test_dangling_class_link_is_named(tmp_path):
    write_classes(tmp_path, ["a", "b"], 3)
    (tmp_path / "forest").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="forest: a symbolic link without a target"):
        ImageFolder(tmp_path).load()


def test_reencoded_rotated_copies_stay_in_one_split(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(14):
        coarse = Image.fromarray(rng.integers(0, 255, (9, 9, 3), np.uint8))
        image = np.asarray(coarse.resize((60, 50), Image.Resampling.BICUBIC))
        for number, copy in enumerate((image, np.rot90(image), image[::-1], image[::-1, ::-1])):
            path = tmp_path / f"{index % 2}/{index}_{number}.jpg"
            write_image(path, copy, quality=95 - 10 * number)
    splits = load_split(ImageFolder(tmp_path))
    assert [len(names) for names in splits.values()] == [40, 8, 8]
    assert sum(len({name.split("_")[0] for name in names}) for names in splits.values()) == 14


def test_lineage_covers_every_ancestor(tmp_path):
    write_classes(tmp_path, [f"{site}/{label}" for site in "xy" for label in "ab"], 7)
    first = ImageFolder(tmp_path / "x")
    first_split = load_split(first)
    second = ImageFolder(tmp_path / "y")
    second.lineage = first.lineage.without_test()
    _ = second.info
    third = ImageFolder(tmp_path / "x", split_seed=3)
    third.lineage = second.lineage.without_test()
    assert load_split(third)["test"] == first_split["test"]
    evaluated = ImageFolder(tmp_path / "x")
    evaluated.configure_for_evaluation(second.info, second.split, second.lineage)
    assert load_split(evaluated)["test"] == first_split["test"]

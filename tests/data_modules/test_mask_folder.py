import pickle
import unicodedata

import numpy as np
import pytest
import rasterio
import rasterio.warp
import torch
from helpers import write_image, write_tiff
from lightning.pytorch import Trainer
from pair_helpers import (
    COLOR_MASK,
    COLORS,
    LABELS,
    load_split,
    make_image,
    read_all_labels,
    write_pairs,
    write_tiles,
)
from PIL import Image

from data_modules.scenes.folder import MaskFolder
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.errors import InputError


def write_palette_mask(path):
    mask = Image.fromarray(5 - LABELS)
    mask.putpalette([0] * 12 + COLORS[::-1].flatten().tolist())
    mask.save(path)


@pytest.mark.parametrize(
    "mask",
    [LABELS, LABELS * 255, LABELS.astype(bool), COLOR_MASK, LABELS.astype(np.uint16) * 300],
)
def test_every_kind_of_mask_gives_the_same_labels(tmp_path, mask):
    write_tiles(tmp_path, mask)
    if mask.ndim == 3:
        write_palette_mask(tmp_path / "Tile 1/masks/image_part_0.png")
    assert all((labels == LABELS).all() for labels in read_all_labels(MaskFolder(tmp_path)))


def test_parts_of_a_scene_stay_in_one_split(tmp_path):
    data = MaskFolder(write_tiles(tmp_path))
    assert data.info.sizes == {"train": 4, "val": 2, "test": 2}
    assert [len({name.split("/")[0] for name in names}) for names in data.split.values()] == [
        2,
        1,
        1,
    ]
    with pytest.raises(InputError, match="2 group"):
        MaskFolder(tmp_path, group_by=r"part_(\d)").load()


def test_unlisted_color_is_named_with_its_fraction(tmp_path):
    write_tiles(tmp_path / "data")
    (tmp_path / "classes.csv").write_text("name,colour\nbuilding,#3C1098\nwater,#E2A929\n")
    stray = COLOR_MASK.copy()
    stray[36:] = 0
    write_image(tmp_path / "data/Tile 2/masks/image_part_1.png", stray)
    options = {"root": tmp_path / "data", "classes": tmp_path / "classes.csv"}
    with pytest.raises(
        InputError, match=r"Tile 2/masks/image_part_1.png: 25% of its pixels are #000000"
    ):
        MaskFolder(**options).load()
    data = MaskFolder(**options, ignore=["#000000"])
    assert sum((labels == IGNORE_INDEX).sum() for labels in read_all_labels(data)) == 12 * 40
    assert data.info.classes == ["building", "water"]


def test_nodata_stays_out_of_statistics_and_labels(tmp_path):
    for index in range(3):
        bands = np.full((5, 48, 40), 1000 + index, np.int16)
        bands[:, :10] = -9999
        write_tiff(
            tmp_path / f"{index}.tif", bands, 10, origin=(5e5 + 400 * index, 6e6), nodata=-9999
        )
        write_image(tmp_path / f"{index}_mask.png", LABELS)
    data = MaskFolder(tmp_path, crop_size=64)
    assert 1000 <= min(data.info.mean) <= 1002 and data.info.pixel_size == [10, 10]
    assert sum(data.info.class_counts) == 38 * 40
    images, labels, _ = data.get_training_batch(0, 0, 0, 1)
    # Nodata, and the part of a crop beyond its scene, mirror the valid pixels and are unlabelled.
    expected = np.pad(LABELS[10:], ((10, 16), (0, 24)), constant_values=IGNORE_INDEX)
    assert (labels.numpy() == expected).all() and (images == data.info.mean[0]).all()


@pytest.mark.parametrize("rotation", ["none", "right_angles", "any_angle"])
def test_crops_match_their_labels_and_differ_by_epoch_step_and_rank(tmp_path, rotation):
    data = MaskFolder(write_tiles(tmp_path), crop_size=32, rotation=rotation)
    _ = data.info
    keys = [(0, 0, 0), (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    batches = [data.get_training_batch(*key, 2) for key in keys]
    assert [torch.equal(batch.images, batches[0].images) for batch in batches] == [
        True,
        True,
        False,
        False,
        False,
    ]
    images, labels, _ = map(torch.cat, zip(*batches, strict=True))
    assert ((images[:, 0] > 50) == labels).float().mean() > 0.99
    assert labels[:, -1].any() == (rotation != "none")


def test_pickled_dataset_excludes_the_trainer(tmp_path):
    data = MaskFolder(write_tiles(tmp_path), crop_size=32)
    data.trainer = trainer = Trainer(accelerator="cpu", logger=False)
    batches = data.train_dataloader().dataset
    sent, key = pickle.dumps(batches), (0, 0, 0, 1)
    assert b"Trainer" not in sent and data.trainer is trainer
    assert torch.equal(pickle.loads(sent)[key].images, batches[key].images)


@pytest.mark.parametrize(
    ("mask", "table"),
    [
        (LABELS * 255, "name,value\nground,0\nroof,1"),
        (COLOR_MASK, "name,id,colour\nground,4,#3C1098\nroof,5,#E2A929"),
    ],
)
def test_a_table_reads_binary_masks_and_prefers_palette_colors(tmp_path, mask, table):
    write_tiles(tmp_path, mask)
    if mask.ndim == 3:
        write_palette_mask(tmp_path / "Tile 1/masks/image_part_0.png")
    (tmp_path / "classes.csv").write_text(table)
    assert all(
        (labels == LABELS).all()
        for labels in read_all_labels(MaskFolder(tmp_path, tmp_path / "classes.csv"))
    )


def test_list_that_divides_a_group_is_rejected(tmp_path):
    (tmp_path / "test.txt").write_text("Tile 0/images/image_part_0.png")
    with pytest.raises(InputError, match="in one group but in different splits"):
        MaskFolder(write_tiles(tmp_path), test_list=tmp_path / "test.txt").load()


def test_a_mask_of_other_ground_is_rejected(tmp_path):
    write_tiff(tmp_path / "a.tif", make_image(0).transpose(2, 0, 1), pixel_size=10)
    write_tiff(tmp_path / "a_mask.tif", LABELS[None], pixel_size=99)
    with pytest.raises(InputError, match=r"a_mask\.tif: its bounds .* cover other ground"):
        MaskFolder(tmp_path).load()


def test_mask_in_another_crs_is_reprojected(tmp_path):
    zone_32 = "EPSG:32632"
    # The mask covers the image with a finer grid, which is rotated by about 5 degrees.
    bounds = rasterio.warp.transform_bounds("EPSG:32633", zone_32, 5e5, 6e6 - 480, 500_400, 6e6)
    transform = rasterio.transform.from_bounds(*bounds, 170, 200)
    x, y = transform @ np.meshgrid(np.arange(170) + 0.5, np.arange(200) + 0.5)
    x, y = np.array(rasterio.warp.transform(zone_32, "EPSG:32633", x.ravel(), y.ravel()))
    rows = ((6e6 - y) // 10).astype(int).clip(0, 47)
    columns = ((x - 5e5) // 10).astype(int).clip(0, 39)
    mask = LABELS[rows, columns].reshape(1, 200, 170)
    for index in range(3):
        write_tiff(tmp_path / f"{index}.tif", make_image(index).transpose(2, 0, 1), 10)
        write_tiff(tmp_path / f"{index}_mask.tif", mask, crs=zone_32, transform=transform)
    for labels in read_all_labels(MaskFolder(tmp_path, check_leaks=False)):
        np.testing.assert_array_equal(labels, LABELS)
    transform = rasterio.Affine(10, 0, 5e5, 0, -10, 6e6)
    write_tiff(tmp_path / "0_mask.tif", LABELS[None], crs=zone_32, transform=transform)
    with pytest.raises(InputError, match=r"0_mask\.tif: its bounds .* cover other ground"):
        MaskFolder(tmp_path, check_leaks=False).load()


def test_mask_band_of_a_label_raster_is_unlabeled(tmp_path, caplog):
    write_pairs(tmp_path, names=("{}.png", "{}_mask.tif"))
    for path in tmp_path.glob("*.tif"):
        with rasterio.open(write_tiff(path, LABELS[None]), "r+") as file:
            file.write_mask(np.arange(48)[:, None] < np.full(40, 36))
    with caplog.at_level("INFO", "data_modules"):
        labels = read_all_labels(MaskFolder(tmp_path))[0]
    assert (labels[:36] == LABELS[:36]).all() and (labels[36:] == IGNORE_INDEX).all()
    assert "25.00% of the training pixels are unlabelled" in caplog.text


def test_smoothed_masks_are_rejected_with_an_option_that_works(tmp_path):
    noise = np.random.default_rng(0).integers(0, 128, LABELS.shape, np.uint8)
    noise.flat[np.flatnonzero(LABELS)[:128]] = range(128)
    write_pairs(tmp_path, mask=128 * LABELS + noise)
    with pytest.raises(InputError, match=r"--data\.mask_threshold 128"):
        MaskFolder(tmp_path).load()
    assert (read_all_labels(MaskFolder(tmp_path, mask_threshold=128))[0] == LABELS).all()


def test_one_bit_masks_among_8_bit_masks_keep_their_foreground(tmp_path):
    write_pairs(tmp_path, mask=255 * LABELS)
    write_pairs(tmp_path, [3], LABELS.astype(bool))
    assert all((labels == LABELS).all() for labels in read_all_labels(MaskFolder(tmp_path)))


@pytest.mark.parametrize(
    ("orientation", "option", "expected"),
    [
        (3, None, None),
        (3, "upright", LABELS),
        (3, "stored", LABELS[::-1, ::-1]),
        (6, None, np.rot90(LABELS, -1)),
    ],
)
def test_mask_orientation_of_an_exif_rotated_image(tmp_path, orientation, option, expected):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for index in range(3):
        write_image(tmp_path / f"{index}.jpg", make_image(index), exif=exif)
        write_image(tmp_path / f"{index}_mask.png", LABELS)
    data = MaskFolder(tmp_path, mask_orientation=option)
    if expected is None:
        with pytest.raises(InputError, match=r"--data\.mask_orientation"):
            data.load()
    else:
        np.testing.assert_array_equal(read_all_labels(data)[0], expected)


def test_untagged_zero_border_is_rejected_with_an_option_that_works(tmp_path):
    for index in range(3):
        bands = make_image(index).transpose(2, 0, 1) + np.uint16(1)
        bands[:, 38:] = 0
        write_tiff(tmp_path / f"{index}.tif", bands, 10, origin=(5e5 + 400 * index, 6e6))
        write_image(tmp_path / f"{index}_mask.png", LABELS)
    with pytest.raises(InputError, match=r"border of zeros.*--data\.nodata 0"):
        MaskFolder(tmp_path).load()
    assert sum(MaskFolder(tmp_path, nodata=0).info.class_counts) == 38 * 40
    assert sum(MaskFolder(tmp_path, nodata=np.nan).info.class_counts) == 48 * 40


@pytest.mark.parametrize(
    "names", [("TrainData", "ValData", "TestData"), ("1_train", "eval", "3_test")]
)
def test_split_directories_are_respected(tmp_path, names):
    for index, name in enumerate(names):
        write_pairs(tmp_path / name, [index])
    for seed in range(3):
        splits = load_split(MaskFolder(tmp_path, split_seed=seed))
        assert list(splits.values()) == [{f"{n}/images/{i}.png"} for i, n in enumerate(names)]


def test_train_list_next_to_a_test_directory(tmp_path):
    write_pairs(tmp_path / "train/north", range(4))
    write_pairs(tmp_path / "test", range(10, 12))
    write_pairs(tmp_path / "test", [12], names=("images/0.png", "masks/0.png"))
    (tmp_path / "train.txt").write_text("0\n1\n2\n")
    splits = load_split(MaskFolder(tmp_path, train_list=tmp_path / "train.txt"))
    assert splits["test"] == {f"test/images/{index}.png" for index in (0, 10, 11)}
    assert splits["train"] | splits["val"] == {f"train/north/images/{i}.png" for i in range(3)}


def test_complete_lists_need_no_group_by(tmp_path):
    lists = {}
    for split, name in (
        ("train", "0/images/image_part_0"),
        ("val", "0/images/image_part_1"),
        ("test", "1/images/image_part_0"),
    ):
        lists[f"{split}_list"] = tmp_path / f"{split}.txt"
        lists[f"{split}_list"].write_text(f"Tile {name}.png")
    assert MaskFolder(write_tiles(tmp_path), **lists).info.sizes == {
        "train": 1,
        "val": 1,
        "test": 1,
    }


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_list_matches_names_in_another_unicode_form(tmp_path, forms):
    on_disk, listed = (unicodedata.normalize(form, "forêt") for form in forms)
    write_pairs(tmp_path, names=(on_disk + "{}.png", listed + "{}_mask.png"))
    (tmp_path / "test.txt").write_text(f"{listed}1.png", "utf-8")
    assert load_split(MaskFolder(tmp_path, test_list=tmp_path / "test.txt"))["test"] == {
        "forêt1.png"
    }


def test_two_kinds_of_scene_are_not_held_out_whole(tmp_path):
    write_pairs(tmp_path / "Train/Rural", range(4))
    write_pairs(tmp_path / "Train/Urban", range(4, 8))
    with pytest.raises(InputError, match=r"--data\.group_by file"):
        MaskFolder(tmp_path).load()
    write_pairs(tmp_path / "Val/Rural", [8])
    assert MaskFolder(tmp_path).info.sizes == {"train": 7, "val": 1, "test": 1}


def test_overlapping_chips_are_dropped_and_counted(tmp_path, caplog):
    for index in range(24):
        bands = make_image(index).transpose(2, 0, 1)
        write_tiff(tmp_path / f"{index}.tif", bands, 1, origin=(5e5 + 20 * index, 6e6))
        write_image(tmp_path / f"{index}_mask.png", LABELS)
    with caplog.at_level("INFO", "lit_rotinv"):
        splits = load_split(MaskFolder(tmp_path))
    by_index = {int(name[:-4]): split for split, names in splits.items() for name in names}
    assert all(by_index.get(index + 1, split) == split for index, split in by_index.items())
    assert len(by_index) >= 20 and "train image(s), as each overlaps the test" in caplog.text


def test_evaluation_resamples_to_the_training_pixel_size(tmp_path):
    for index, factor in enumerate((1, 1, 1, 2)):
        root = tmp_path / str(factor)
        image, mask = (x.repeat(factor, 0).repeat(factor, 1) for x in (make_image(index), LABELS))
        origin = (5e5 + 400 * index, 6e6)
        write_tiff(root / f"{index}.tif", image.transpose(2, 0, 1), 10 / factor, origin=origin)
        write_image(root / f"{index}_mask.png", mask)
    trained = MaskFolder(tmp_path / "1")
    evaluated = MaskFolder(tmp_path / "2")
    evaluated.configure_for_evaluation(trained.info, trained.split, trained.lineage)
    np.testing.assert_array_equal(read_all_labels(evaluated), [LABELS])

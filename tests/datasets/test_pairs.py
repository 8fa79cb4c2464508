import pytest

from lit_rotinv.datasets.pairs import find_pairs, get_pair_key
from lit_rotinv.errors import InputError


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_pairs(root, *patterns):
    return [
        (pair.name, pair.mask.relative_to(root).as_posix()) for pair in find_pairs(root, *patterns)
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("a/7_sat.jpg", "a/7_mask.png"),
        ("train_images/X 1.TIF", "train_labels/x 1.png"),
        ("img_01.png", "gt/01.png"),
        ("Ann Arbor/LC08_L1GT/img7.tif", "Ann Arbor/LC08_L1GT/mask7.tif"),
    ],
)
def test_common_mask_names_share_the_key_of_their_image(names):
    (image, image_is_mask), (mask, mask_is_mask) = map(get_pair_key, names)
    assert image == mask and mask_is_mask and not image_is_mask


@pytest.mark.parametrize(
    ("image", "mask", "others", "patterns"),
    [
        (
            "JPEGImages/{}.jpg",
            "SegmentationClass/{}.png",
            ["JPEGImages/9.jpg", "SegmentationObject/1.png"],
            (),
        ),
        ("img_dir/train/{}.png", "ann_dir/train/{}.png", ["img_dir/test/9.png"], ()),
        ("Skin/{}-SB.jpg", "Skin Masks/{}-SB-Mask-EXP1.png", [], ()),
        (
            "top/p_{}_RGB.tif",
            "5_Labels/p_{}_label.tif",
            ["top/p_1_IRRG.tif"],
            ("top/*_RGB.tif", "*_label.tif"),
        ),
        ("output/M-33_{}.jpg", "output/M-33_{}_m.png", [], ("*.jpg", "*_m.png")),
        ("output/M-33_{}.png", "output/M-33_{}_m.png", [], ("*.png", "*_m.png")),
        (
            "{}_json/img.png",
            "{}_json/label.png",
            ["1_json/label_viz.png"],
            ("*/img.png", "*/label.png"),
        ),
        ("train/rgb/{}.tif", "train/ref/{}.png", ["test/rgb/1.tif"], ("rgb/*", "ref/*")),
    ],
    ids=[
        "voc",
        "mmseg",
        "annotator",
        "potsdam",
        "landcover",
        "landcover_png",
        "labelme",
        "unlabeled",
    ],
)
def test_layout_is_paired(tmp_path, image, mask, others, patterns):
    expected = [(image.format(index), mask.format(index)) for index in range(3)]
    create_files(tmp_path, *others, *(name for pair in expected for name in pair))
    assert list_pairs(tmp_path, *patterns) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test/images/2.png", "2.png: has no mask"),
        ("train/images/2.png", "2.png: has no mask"),
        ("test/masks/2.png", "2.png: has no image"),
        ("test/images/1.tif", "1.tif: has the same pairing key as"),
    ],
)
def test_unpaired_file_is_named(tmp_path, name, message):
    create_files(tmp_path, "test/images/1.png", "test/masks/1.png", name)
    with pytest.raises(InputError, match=message):
        find_pairs(tmp_path)


def test_dangling_link_is_named(tmp_path):
    create_files(tmp_path, "a/1.png", "a/1_mask.png")
    (tmp_path / "b").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="b: a symbolic link without a target"):
        find_pairs(tmp_path)

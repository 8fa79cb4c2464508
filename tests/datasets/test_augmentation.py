import albumentations
import numpy as np
import pytest

from lit_rotinv.datasets.augmentation import CropAugmentation, serialize_pipeline
from lit_rotinv.datasets.info import IGNORE_INDEX, DataInfo
from lit_rotinv.errors import InputError

LABELS = (np.arange(32) < np.arange(32)[:, None] // 2).astype(np.uint8)
# Five bands of signed values, beyond the [0, 1] to which albumentations clips.
IMAGE = np.float32(4000 * LABELS[..., None].astype(int) - 1000 + np.arange(5))
INFO = DataInfo(
    "a", "segmentation", ["0", "1"], [1, 1], [0] * 5, [1] * 5, [-1000, 3004], {}, "", "int16"
)


def augment_crop(pipeline, seed=0, is_rotated=False):
    return CropAugmentation(is_rotated, pipeline)(IMAGE.copy(), LABELS.copy(), INFO, seed)


@pytest.mark.parametrize("form", ["list", "compose", "dict", "file"])
def test_every_form_of_pipeline_keeps_physical_values(tmp_path, form):
    compose = albumentations.Compose([albumentations.HorizontalFlip(p=1)])
    albumentations.save(compose, tmp_path / "a.yaml", "yaml")
    pipelines = {
        "list": [{"HorizontalFlip": {"p": 1}}],
        "compose": compose,
        "dict": serialize_pipeline(compose),
        "file": str(tmp_path / "a.yaml"),
    }
    image, labels = augment_crop(pipelines[form])
    np.testing.assert_allclose(image, IMAGE[:, ::-1], atol=1e-3)
    np.testing.assert_array_equal(labels, LABELS[:, ::-1])


def test_draws_depend_only_on_the_seed():
    images = [augment_crop([{"RandomBrightnessContrast": {"p": 1}}], seed)[0] for seed in (0, 0, 5)]
    assert np.array_equal(images[0], images[1]) and not np.array_equal(images[0], images[2])


def test_rotation_keeps_physical_values():
    image, labels = augment_crop(None, is_rotated=True)
    assert (image.min(), image.max()) == pytest.approx((-1000, 3004))
    assert ((image[..., 0] > 1000) == labels).mean() > 0.98


@pytest.mark.parametrize("fill_mask", [0, IGNORE_INDEX])
def test_padding_is_unlabeled(fill_mask):
    arguments = {"translate_px": {"x": 5, "y": 0}, "fill_mask": fill_mask, "p": 1}
    _, labels = augment_crop([{"Affine": arguments}])
    assert (labels[:, :5] == IGNORE_INDEX).all() and (labels[:, 5:] == LABELS[:, :-5]).all()


@pytest.mark.parametrize(
    "name",
    ["D4", "ElasticTransform", "GridDistortion", "CoarseDropout", "Perspective", "GaussNoise"],
)
def test_common_transforms_keep_the_label_set(name):
    image, labels = augment_crop([{name: {"p": 1}}])
    assert image.shape == IMAGE.shape and {0, 1} <= set(labels.flat) <= {0, 1, IGNORE_INDEX}


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (["HorizontalFlop"], "HorizontalFlop"),
        ([{"HorizontalFlip": {"probability": 1}}], "probability"),
        ([{"CenterCrop": {"height": 8, "width": 8}}], r"changed a crop from \(32, 32, 5\)"),
    ],
)
def test_invalid_pipeline_is_rejected(pipeline, message):
    with pytest.raises(InputError, match=message):
        augment_crop(pipeline)

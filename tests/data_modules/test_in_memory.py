import gzip
import hashlib
import struct
import zipfile

import numpy as np
import pytest
import torch

from data_modules.images import rotated_mnist
from data_modules.images.mnist import IDX_FILES, MNIST, Digits, FashionMNIST
from lit_rotinv.errors import InputError


@pytest.fixture
def idx_directory(tmp_path):
    """300 and 100 images in MNIST's format. Each holds its own number in its central pixels."""
    numbers = np.arange(400)
    images = np.zeros((400, 28, 28), np.uint8)
    images[:, 10:18, 10:18] = (numbers // 10 + 1)[:, None, None]
    arrays = (images[:300], numbers[:300] % 10, images[300:], numbers[300:] % 10)
    for name, array in zip(IDX_FILES, arrays, strict=True):
        content = (
            struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            + array.astype("u1").tobytes()
        )
        zipped = "labels" in name
        (tmp_path / (name + ".gz" * zipped)).write_bytes(
            gzip.compress(content) if zipped else content
        )
    return tmp_path


def get_image_numbers(part):
    return set(((part.images[:, 0, 14, 14].long() - 1) * 10 + part.labels).tolist())


def test_subsets_are_balanced_nested_and_independent_of_the_training_seed(idx_directory):
    subsets = []
    for size in (25, 100):
        torch.manual_seed(size)
        data = MNIST(idx_directory, val_size=50, train_size=size)
        assert max(data.info.class_counts) - min(data.info.class_counts) <= 1
        assert data.info.sizes == {"train": size, "val": 50, "test": 100}
        train = data.splits["train"]
        assert not get_image_numbers(train) & get_image_numbers(data.splits["val"])
        assert data.info.mean == pytest.approx([train.images.double().mean().item()])
        assert data.info.std == pytest.approx([train.images.double().std(correction=0).item()])
        subsets.append(get_image_numbers(train))
    assert subsets[0] < subsets[1]


def test_processes_divide_an_epoch_without_overlap():
    data = Digits(train_size=64, batch_size=8)
    batches = [
        data.get_training_batch(5, s, r, 2)
        for s in range(data.get_steps_per_epoch(2))
        for r in (0, 1)
    ]
    assert sorted(torch.cat([batch.indices for batch in batches]).tolist()) == list(range(64))


@pytest.mark.parametrize("name", [IDX_FILES[0], IDX_FILES[1] + ".gz"])
def test_truncated_file_is_named(idx_directory, name):
    (idx_directory / name).write_bytes((idx_directory / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{name}: corrupt"):
        MNIST(idx_directory).load()


def test_fashion_mnist_rejects_mnist_files(idx_directory, monkeypatch):
    monkeypatch.setattr(
        MNIST, "checksums", [hashlib.md5((idx_directory / IDX_FILES[0]).read_bytes()).hexdigest()]
    )
    with pytest.raises(InputError, match="belongs to mnist, not fashion_mnist"):
        FashionMNIST(idx_directory).load()


def test_generated_rotated_digits_are_labelled_and_share_no_source(idx_directory, monkeypatch):
    monkeypatch.setattr(rotated_mnist, "GENERATED_TRAIN", 100)
    monkeypatch.setattr(rotated_mnist, "GENERATED_TEST", 250)
    data = rotated_mnist.RotatedMNIST(root=idx_directory, val_size=30)
    assert data.info.name == "rotated_mnist_generated"
    assert len(set().union(*map(get_image_numbers, data.splits.values()))) == 380
    assert data.splits["test"].images[:, 0, 9, 14].any()


def test_the_original_rotated_digits_are_read_from_their_archive(tmp_path):
    rows = "\n".join(" ".join(["0.2"] * 784 + [f"{i % 10:.6e}"]) for i in range(40))
    with zipfile.ZipFile(tmp_path / rotated_mnist.ARCHIVE, "w") as archive:
        for name in rotated_mnist.AMAT_FILES:
            archive.writestr(name, rows)
    info = rotated_mnist.RotatedMNIST(root=tmp_path, val_size=10).info
    assert (info.name, info.mean, info.class_counts) == ("rotated_mnist", [51], [3] * 10)


def test_run_is_not_evaluated_on_digits_of_another_split_seed():
    trained = Digits()
    evaluated = Digits(split_seed=1)
    evaluated.configure_for_evaluation(trained.info, trained.split, trained.lineage)
    with pytest.raises(InputError, match="has trained on digits with split_seed 0"):
        evaluated.load()

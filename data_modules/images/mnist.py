"""MNIST, Fashion-MNIST, and the 5,000 MNIST digits that ship with the package."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from data_modules.images.in_memory import InMemoryImages, Labelled, Source, hold_out
from lit_rotinv.errors import InputError
from lit_rotinv.io.digests import compute_file_digest
from lit_rotinv.io.download import download_file
from lit_rotinv.io.idx import find_idx, read_idx

DIGITS = [str(digit) for digit in range(10)]
IDX_FILES = (
    "train-images-idx3-ubyte", "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte",
)  # fmt: skip


class Digits(InMemoryImages):
    """5,000 real MNIST digits (see `digits.txt`): 3,500 train, 500 validation, 1,000 test."""

    has_seeded_test_set = True

    def read(self) -> Source:
        with np.load(Path(__file__).with_name("digits.npz")) as file:
            pool = Labelled(
                torch.from_numpy(file["images"]), torch.from_numpy(file["labels"]).long()
            )
        rest, test = hold_out(pool, 1000, self.split_seed)
        train, val = hold_out(rest, 500, self.split_seed)
        splits = {"train": train, "val": val, "test": test}
        return Source("digits", DIGITS, splits, {"black_background": True})


class MNIST(InMemoryImages):
    """The MNIST digits of LeCun, Cortes and Burges.

    Args:
        root: The directory of the four idx files, gzipped or not. Missing ones are downloaded.
        val_size: Training images held out to choose the best epoch.
    """

    name = "mnist"
    classes: ClassVar[list[str]] = DIGITS
    url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c",
    )  # fmt: skip

    def __init__(self, root: Path, val_size: int = 5000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = Path(root)
        self.val_size = val_size

    def read(self) -> Source:
        pool, test = self.read_idx_pairs()
        train, val = hold_out(pool, self.val_size, self.split_seed)
        splits = {"train": train, "val": val, "test": test}
        return Source(self.name, self.classes, splits, {"black_background": True})

    def read_idx_pairs(self) -> list[Labelled]:
        """Return the training set and the test set."""
        paths = [
            self._fetch_file(name, md5) for name, md5 in zip(IDX_FILES, self.checksums, strict=True)
        ]
        pairs = []
        for image_path, label_path in (paths[:2], paths[2:]):
            images = read_idx(image_path, 3)
            labels = read_idx(label_path, 1).long()
            if len(images) != len(labels) or labels.max() >= len(self.classes):
                raise InputError(f"{label_path}: not one label of 0 to 9 for each of {image_path}")
            pairs.append(Labelled(images[:, None], labels))
        return pairs

    def _download_file(self, url: str, path: Path, md5: str) -> None:
        if not self.may_download:
            raise InputError(f"{path}: missing. Set --data.root to its directory")
        download_file(url, path, md5)

    def _fetch_file(self, name: str, md5: str) -> Path:
        path = find_idx(self.root, name)
        if path is None:
            path = self.root / f"{name}.gz"
            self._download_file(f"{self.url}{name}.gz", path, md5)
        # The two sets use the same file names.
        other = MNIST if isinstance(self, FashionMNIST) else FashionMNIST
        if compute_file_digest(path, "md5") in other.checksums:
            raise InputError(f"{path}: belongs to {other.name}, not {self.name}; check --data.root")
        return path


class FashionMNIST(MNIST):
    """Zalando Research's Fashion-MNIST."""

    name = "fashion_mnist"
    classes: ClassVar[list[str]] = [
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
        "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ]  # fmt: skip
    url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    checksums = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310",
    )  # fmt: skip

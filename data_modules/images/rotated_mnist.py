"""Rotated MNIST (Larochelle et al., 2007), or a set generated in the same way."""

import logging
import zipfile
from typing import Any, Literal

import numpy as np
import torch

from data_modules.images.in_memory import Labelled, Source, get_permutation, hold_out
from data_modules.images.mnist import DIGITS, IDX_FILES, MNIST
from lit_rotinv.datasets.transforms import rotate_images
from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import write_bytes
from lit_rotinv.io.idx import find_idx

log = logging.getLogger(__name__)
ARCHIVE = "mnist_rotation_new.zip"
ARCHIVE_URL = f"http://www.iro.umontreal.ca/~lisa/icml2007data/{ARCHIVE}"
ARCHIVE_MD5 = "0f9a947ff3d30e95cd685462cbf3b847"
AMAT_FILES = [
    f"mnist_all_rotation_normalized_float_{part}.amat" for part in ("train_valid", "test")
]
GENERATED_TRAIN = 12_000
GENERATED_TEST = 50_000


class RotatedMNIST(MNIST):
    """Digits at uniformly random angles.

    Args:
        source: `original` reads the two .amat files in `root`, or downloads them. `generated`
            rotates the MNIST in `root`: 12,000 digits to train and 50,000 others to test, named
            rotated_mnist_generated in every result. `auto` generates only if `root` holds MNIST
            and not the original.
        val_size: Digits held out to choose the best epoch.
    """

    def __init__(
        self,
        source: Literal["auto", "original", "generated"] = "auto",
        val_size: int = 2000,
        **kwargs: Any,
    ) -> None:
        super().__init__(val_size=val_size, **kwargs)
        self.source = source

    def read(self) -> Source:
        has_original = any((self.root / name).exists() for name in (*AMAT_FILES, ARCHIVE))
        only_mnist = find_idx(self.root, IDX_FILES[0]) and not has_original
        if self.source == "generated" or (self.source == "auto" and only_mnist):
            self.has_seeded_test_set = True
            log.info("Generating rotated digits from MNIST: not the original test set.")
            name, (pool, test) = "rotated_mnist_generated", self._generate_digits()
        else:
            name, (pool, test) = "rotated_mnist", map(self._read_amat, AMAT_FILES)
        train, val = hold_out(pool, self.val_size, self.split_seed)
        splits = {"train": train, "val": val, "test": test}
        return Source(name, DIGITS, splits, {"black_background": True})

    def _generate_digits(self) -> tuple[Labelled, Labelled]:
        digits = Labelled(*map(torch.cat, zip(*self.read_idx_pairs(), strict=True)))
        count = GENERATED_TEST + GENERATED_TRAIN + self.val_size
        if count > len(digits.labels):
            raise InputError(f"{self.root}: holds {len(digits.labels)} digits; {count} are needed")
        # Each source digit is used once, so none can be in two splits.
        images, labels = digits.take(get_permutation(len(digits.labels), self.split_seed)[:count])
        degrees = torch.from_numpy(np.random.default_rng(self.split_seed).uniform(0, 360, count))
        pieces = zip(images.split(4096), degrees.float().split(4096), strict=True)
        parts = [
            rotate_images(piece.float(), angles, True).round().byte() for piece, angles in pieces
        ]
        rotated = Labelled(torch.cat(parts), labels)
        return rotated.take(slice(GENERATED_TEST, None)), rotated.take(slice(GENERATED_TEST))

    def _read_amat(self, name: str) -> Labelled:
        path = self.root / name
        archive = self.root / ARCHIVE
        if not path.exists():
            if not archive.exists():
                self._download_file(ARCHIVE_URL, archive, ARCHIVE_MD5)
            try:
                with zipfile.ZipFile(archive) as zipped:
                    write_bytes(path, zipped.read(name))
            except (zipfile.BadZipFile, KeyError) as error:
                raise InputError(f"{archive}: corrupt ({error})") from error
        try:
            rows = torch.from_numpy(np.loadtxt(path, np.float32, ndmin=2, encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{path}: corrupt or truncated ({error})") from error
        if rows.shape[1] != 785 or not torch.isin(rows[:, -1], torch.arange(10.0)).all():
            raise InputError(f"{path}: each row must hold 784 pixel values and a label of 0 to 9")
        images = (rows[:, :-1] * 255).round().clamp(0, 255).byte()
        return Labelled(images.view(-1, 1, 28, 28), rows[:, -1].long())

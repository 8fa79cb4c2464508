"""Small pairs of an image and a mask, for the tests of the file-based data path."""

import numpy as np
from helpers import write_image

COLORS = np.array([(60, 16, 152), (226, 169, 41)], np.uint8)
LABELS = (np.arange(48)[:, None] < np.arange(40) // 2).astype(np.uint8)
COLOR_MASK = COLORS[LABELS]


def make_image(seed):
    """Return a (48, 40, 3) image whose first band is 100 times `LABELS`."""
    pixels = np.random.default_rng(seed).integers(0, 255, (48, 40, 3), np.uint8)
    pixels[..., 0] = 100 * LABELS
    return pixels


def write_pairs(root, seeds=range(3), mask=LABELS, names=("images/{}.png", "masks/{}.png")):
    for seed in seeds:
        write_image(root / names[0].format(seed), make_image(seed))
        write_image(root / names[1].format(seed), mask)
    return root


def write_tiles(root, mask=COLOR_MASK):
    """Write four directories of two pairs each."""
    for tile in range(4):
        for part in range(2):
            name = f"image_part_{part}.png"
            write_image(root / f"Tile {tile}/images/{name}", make_image(2 * tile + part))
            write_image(root / f"Tile {tile}/masks/{name}", mask)
    return root


def read_all_labels(data):
    return [
        data.get_evaluation_batch(split, range(index, index + 1)).labels[0].numpy()
        for split, size in data.info.sizes.items()
        for index in range(size)
    ]


def load_split(data):
    """Return the set of file names in each split."""
    _ = data.info
    return {split: set(files) for split, files in data.split.items()}

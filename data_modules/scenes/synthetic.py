"""Generated scenes in DeepGlobe's file layout, for trying things out without any data."""

from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from data_modules.scenes.deepglobe import CLASSES, DeepGlobe
from lit_rotinv.datasets.cache import CACHE_DIRECTORY
from lit_rotinv.datasets.pairs import Pair
from lit_rotinv.errors import check_range
from lit_rotinv.io.atomic import atomic_path

VERSION = 1
# Agriculture and rangeland share a color, as urban and barren do: only texture tells them apart.
GROUND_COLORS = np.array(
    [(150, 135, 120), (110, 125, 70), (110, 125, 70), (55, 90, 55), (55, 85, 105), (150, 135, 120)]
)


class SyntheticScenes(DeepGlobe):
    """Parcels of textured land. Furrows, streets and shadows run one way, so rotation matters.

    Args:
        scenes: How many to generate.
        scene_size: Their side in pixels.
        root: The parent of their directory. By default, the user's cache directory.
    """

    def __init__(
        self, scenes: int = 48, scene_size: int = 96, root: Path | None = None, **kwargs: Any
    ) -> None:
        check_range("scenes", scenes, 3, 10_000)
        check_range("scene_size", scene_size, 16, 4096)
        super().__init__(
            Path(root or CACHE_DIRECTORY) / f"synthetic-{VERSION}-{scenes}x{scene_size}", **kwargs
        )
        self.scene_count = scenes
        self.scene_size = scene_size

    @property
    def title(self) -> str:
        return "synthetic_scenes"

    def find_pairs(self) -> list[Pair]:
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / ".lock"):
            for index in range(self.scene_count):
                paths = [self.root / "train" / f"{index}_{end}" for end in ("sat.jpg", "mask.png")]
                if not all(path.exists() for path in paths):
                    for path, pixels in zip(paths, draw_scene(index, self.scene_size), strict=True):
                        with atomic_path(path) as temporary_path:
                            Image.fromarray(pixels).save(temporary_path, quality=92)
            return super().find_pairs()


def draw_scene(seed: int, size: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return an RGB image and its RGB mask."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size]

    def make_noise(grain: int) -> NDArray[np.float32]:
        coarse = rng.standard_normal((size // grain + 2,) * 2, np.float32)
        return np.asarray(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC))

    labels = np.argmax([make_noise(40) for _ in GROUND_COLORS], axis=0)
    heading = rng.normal(0, 0.15)
    crowns = make_noise(3)
    textures = [
        np.where((x % 9 < 2) | (y % 14 < 2), -35, 15),
        22 * np.sin((x * np.cos(heading) + y * np.sin(heading)) * rng.uniform(1, 1.4)),
        14 * make_noise(2),
        16 * (crowns - np.roll(crowns, 2, axis=0)),
        3 * make_noise(8),
        12 * make_noise(7),
    ]
    image = GROUND_COLORS[labels] + rng.normal(0, 5, 3) + np.choose(labels, textures)[..., None]
    image += rng.normal(0, 4, image.shape)
    mask = np.array(list(CLASSES.values()), np.uint8)[labels]
    return image.clip(0, 255).astype(np.uint8), mask

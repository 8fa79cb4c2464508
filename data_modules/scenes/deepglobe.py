"""The DeepGlobe land-cover data (Demir et al., 2018)."""

from pathlib import Path
from typing import Any

from data_modules.scenes.folder import MaskFolder
from lit_rotinv.datasets.classes import ClassTable, Color
from lit_rotinv.datasets.pairs import Pair, find_pairs
from lit_rotinv.errors import InputError

SOURCE = "https://www.kaggle.com/datasets/balraj98/deepglobe-land-cover-classification-dataset"
CLASSES: dict[str, Color] = {
    "urban": (0, 255, 255),
    "agriculture": (255, 255, 0),
    "rangeland": (255, 0, 255),
    "forest": (0, 255, 0),
    "water": (0, 0, 255),
    "barren": (255, 255, 255),
    "unknown": (0, 0, 0),
}
# Circulating copies of the masks have a few red pixels, which are no class.
STRAY_COLOR = "#FF0000"


class DeepGlobe(MaskFolder):
    """The directory as Kaggle delivers it, or a flat one of `<id>_sat.jpg` and `<id>_mask.png`.

    The default fractions give the thesis's 600/100/100 proportions.
    """

    default_mask_threshold = 128
    unscored = ("unknown",)

    def __init__(self, root: Path, **kwargs: Any) -> None:
        super().__init__(root, **kwargs)
        self.ignore = [*self.ignore, STRAY_COLOR]

    @property
    def title(self) -> str:
        return "deepglobe"

    def class_table(self) -> ClassTable:
        return super().class_table() or ClassTable(list(CLASSES), list(CLASSES.values()))

    def find_pairs(self) -> list[Pair]:
        # Kaggle's valid and test directories have no masks.
        directory = self.root / "train" if (self.root / "train").is_dir() else self.root
        if not any("_sat." in path.name.lower() for path in directory.glob("*")):
            raise InputError(
                f"{self.root}: holds no DeepGlobe scenes. Its licence forbids redistribution: "
                f"download them from {SOURCE} and set --data.root to their directory"
            )
        return find_pairs(directory)

"""The published scores, and the runs that repeat their experiments."""

from typing import NamedTuple

from lit_rotinv.reports.results import Result

NINS = ("nin_cnn", "nin_gauss", "nin_schmid", "nin_mixed")
DEFAULT_SIGMA_SET = 4
DEEPGLOBE_SCENE_COUNT = 803
NIN_EPOCHS = 1200
UNET_EPOCHS = 350
# Kumar et al. give no schedule; this is that of the `paper` profile.
KUMAR_EPOCHS = 50
# Dhar's Table 2: nin_schmid on 1,000 MNIST images, by σ set.
SIGMA_SETS = (56.73, 71.21, 75.99, 74.61, 78.26, 73.21)
# Dhar's Tables 3 and 4: upright and at right angles, by training size.
UPRIGHT = {
    50000: (99.65, 99.25, 97.65, 99.44),
    20000: (99.50, 99.14, 96.28, 99.13),
    10000: (99.28, 99.12, 94.82, 99.05),
    5000: (98.59, 98.63, 92.04, 98.72),
    2000: (97.50, 97.49, 85.27, 97.92),
    1000: (96.59, 96.54, 78.26, 96.36),
    500: (94.44, 94.31, 70.01, 94.18),
    300: (92.81, 91.84, 62.52, 92.23),
}
ROTATED = {
    10000: (24.38, 24.83, 94.82, 24.44),
    5000: (26.94, 26.32, 92.04, 23.27),
    2000: (26.18, 21.42, 85.27, 23.46),
    1000: (25.15, 25.81, 78.26, 24.89),
    500: (23.88, 20.18, 70.01, 22.39),
    300: (22.56, 16.48, 62.52, 20.47),
}
# Dhar's Table 5: mIoU upright and rotated, by model and augmentation.
LAND_COVER = {
    ("unet", "none"): (65.58, 63.25),
    ("unet", "right_angles"): (69.06, 68.72),
    ("unet_schmid", "none"): (40.42, 40.40),
    ("unet_schmid", "right_angles"): (43.99, 43.99),
}
# Kumar's Tables I and II, by data set and network layout.
POOLING = {
    ("mnist", "mnist"): {
        "pool_max": 98.72, "pool_avg": 98.80, "pool_mixed": 98.86, "pool_stochastic": 98.90,
        "pool_wavelet": 99.01, "sift_cnn": 99.56, "sift_hybrid": 99.58,
    },
    ("fashion_mnist", "fashion"): {
        "pool_max": 93.40, "pool_avg": 93.15, "pool_mixed": 93.27,
        "sift_cnn": 93.52, "sift_hybrid": 93.47,
    },
}  # fmt: skip
# Dhar's Table 7.1: each class's percentage of DeepGlobe's pixels.
CLASS_PERCENTAGES = {
    "urban": 9.35, "agriculture": 56.76, "rangeland": 10.21, "forest": 13.75, "water": 3.74,
    "barren": 6.14, "unknown": 0.04,
}  # fmt: skip


class Entry(NamedTuple):
    """An experiment of either paper. `detail` distinguishes those of one model on one data set."""

    data: str
    model: str
    detail: str = ""
    sigma_set: int = DEFAULT_SIGMA_SET

    @property
    def description(self) -> str:
        is_default = self.sigma_set == DEFAULT_SIGMA_SET
        return self.detail if is_default else f"{self.detail}, σ set {self.sigma_set}"


def _index_scores() -> dict[Entry, tuple[float, float | None]]:
    scores: dict[Entry, tuple[float, float | None]] = {}
    for size, row in UPRIGHT.items():
        for model, upright, rotated in zip(NINS, row, ROTATED.get(size, [None] * 4), strict=True):
            scores[Entry("mnist", model, f"{size} images")] = upright, rotated
    for sigma_set, score in enumerate(SIGMA_SETS):
        scores.setdefault(Entry("mnist", "nin_schmid", "1000 images", sigma_set), (score, None))
    for (model, rotation), pair in LAND_COVER.items():
        scores[Entry("deepglobe", model, f"rotation {rotation}")] = pair
    for (data, layout), by_model in POOLING.items():
        scores |= {Entry(data, m, f"{layout} layout"): (s, None) for m, s in by_model.items()}
    return scores


# The score of each experiment, upright and at right angles.
PUBLISHED = _index_scores()


def find_entry(result: Result) -> Entry | None:
    """Return the experiment that `result` repeats, whether or not a paper gives its score."""
    settings = result.settings
    data = result.data.name
    model = result.model_name
    prefix = "model.options."
    options = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
    rotation = settings.get("data.rotation", "none")
    if data == "deepglobe" and not options.keys() - {"width"}:
        return Entry(data, model, f"rotation {rotation}")
    if rotation != "none" or settings.get("data.distortion") or settings.get("data.shift"):
        return None
    if model in NINS and not options.keys() - {"sigma_set", "width", "dropout"}:
        sigma_set = options.get("sigma_set", DEFAULT_SIGMA_SET)
        return Entry(data, model, f"{result.train_size} images", sigma_set)
    if result.train_size >= 50_000 and not options.keys() - {"layout"}:
        return Entry(data, model, f"{options.get('layout', 'mnist')} layout")
    return None


def is_whole_deepglobe(result: Result) -> bool:
    """Return whether `result` used all of DeepGlobe's scenes, at their own resolution."""
    return result.data.scale == 1 and sum(result.data.sizes.values()) >= DEEPGLOBE_SCENE_COUNT


def has_paper_budget(result: Result) -> bool:
    """Return whether every seed trained for as many epochs as the paper's experiment."""
    epoch_count = NIN_EPOCHS if result.model_name in NINS else KUMAR_EPOCHS
    if result.data.is_segmentation:
        if not is_whole_deepglobe(result):
            return False
        epoch_count = UNET_EPOCHS
    world_size = result.settings.get("trainer.num_nodes", 1)
    if isinstance(device_count := result.settings.get("trainer.devices"), int):
        world_size *= device_count
    epoch_steps = max(1, result.train_size // (result.settings["data.batch_size"] * world_size))
    return min(result.get_values("train/steps")) >= epoch_count * epoch_steps


def get_scores(entry: Entry | None) -> tuple[float | None, float | None]:
    """Return the paper's score upright and at right angles, where it gives them."""
    return PUBLISHED[entry] if entry is not None and entry in PUBLISHED else (None, None)

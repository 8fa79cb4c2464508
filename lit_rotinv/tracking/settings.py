"""A run's configuration as flat settings."""

from typing import Any

from lit_rotinv.models.migrations import LEGACY_DEFAULTS

# Settings that do not change what a run learns. The data fingerprint covers the files' content.
RESUME_IGNORED_KEYS = {
    "run_dir", "overwrite", "summary", "min_train_steps", "data.root", "data.cache_dir",
    "data.num_workers", "data.classes", "data.train_list", "data.val_list", "data.test_list",
    "data.images", "data.masks", "data.labels", "data.aoi", "data.val_aoi", "data.test_aoi",
    "trainer.enable_progress_bar", "trainer.profiler",
}  # fmt: skip
BUDGET_KEYS = ("trainer.max_epochs", "trainer.max_steps")


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings by their command-line names."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value.rpartition(".")[2] if key == "class_path" else value
    return flat


def get_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the flat settings that determine a run's result."""
    return LEGACY_DEFAULTS | {
        key: value
        for key, value in flatten_config(config).items()
        # None is a meaningful value for a model's option.
        if key not in RESUME_IGNORED_KEYS
        and (value is not None or key.startswith("model.options."))
    }


def compare_settings(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the (stored, new) values of each setting that differs between two configurations."""
    old = get_settings(stored)
    new = get_settings(config)
    known_keys = flatten_config(stored)
    return {
        key: (old.get(key, "unset"), new.get(key, "unset"))
        for key in sorted(old | new)
        # NaN differs from itself, and a setting that a later Lightning added is no change.
        if repr(old.get(key, ...)) != repr(new.get(key, ...))
        and old.get(key, ...) != new.get(key, ...)
        and (key in known_keys or not key.startswith("trainer."))
    }


def is_extension(differences: dict[str, tuple[Any, Any]]) -> bool:
    """Return whether the only differences are larger limits on epochs or steps."""
    return bool(differences) and all(
        key in BUDGET_KEYS and isinstance(old, int) and isinstance(new, int) and 0 < old < new
        for key, (old, new) in differences.items()
    )


def describe_variant(config: dict[str, Any]) -> str:
    """Return the model's name, with its non-default options and its augmentation."""
    flat = flatten_config(config)
    words = [flat["model.name"]]
    for key, value in (config["model"]["init_args"].get("options") or {}).items():
        words.append(key if value is True else f"{key}={str(value).replace(' ', '')}")
    if flat.get("data.rotation", "none") != "none":
        words.append(f"+{flat['data.rotation']}")
    if flat.get("data.distortion"):
        words.append("+distortion")
    if flat.get("data.shift") is not None:
        words.append(f"shift={flat['data.shift']:g}")
    return " ".join(words)

"""Every migration from an earlier stored format to the current one.

Format 2 added `taper` and `dropout` to `steerable`. Format 3 added the lineage, scale tags and
mirrored nodata, and stores the state of each callback separately.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.datasets.lineage import SEEN_SPLITS, Lineage

FORMAT_VERSION = 3
# What a run did if its config.yaml lacks the setting.
LEGACY_DEFAULTS = {
    "model.optimizer": "adamw",
    "model.bias_lr_share": 1.0,
    "model.encoder_lr_share": 1.0,
    "model.freeze_norm": False,
    "model.consistency": 0.0,
    "data.check_leaks": True,
    "data.zoom": 1.0,
}
MAX_ANCESTOR_COUNT = 100


def migrate_data_info(fields: dict[str, Any], version: int) -> DataInfo:
    """Return the stored `DataInfo`, with the preprocessing that the run was trained with."""
    if version < 3:
        fields = {"apply_scale_tags": False, "mirror_nodata": False} | fields
    return DataInfo(**fields)


def migrate_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Update the contents of the checkpoint at `path` in memory. Its `format` is unchanged."""
    metadata = checkpoint["rotinv"]
    version = metadata["format"]
    if version < 2 and metadata["name"] == "steerable":
        metadata["options"] |= {"taper": 0.0, "dropout": 0.0}
    if version < 3:
        metadata["data"] = vars(migrate_data_info(metadata["data"], version))
        metadata["lineage"] = _read_lineage(path.parent).to_json()
        if progress := checkpoint.get("callbacks", {}).pop("Progress", None):
            checkpoint["callbacks"]["Timer"] = {"time_elapsed": {"train": progress.pop("seconds")}}
            checkpoint["callbacks"]["BestCheckpoint"] = progress


def _read_lineage(directory: Path) -> Lineage:
    """Collect split.json from a run directory, and from those of its ancestors that remain."""
    lineage = Lineage()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        for _ in range(MAX_ANCESTOR_COUNT):
            if (directory / "split.json").is_file():
                split = json.loads((directory / "split.json").read_bytes())
                for name in SEEN_SPLITS:
                    lineage = lineage.extend(name, split[name].values(), [])
            config = yaml.safe_load((directory / "config.yaml").read_bytes())
            source = Path(config["model"]["init_args"]["init_from"])
            directory = source.parent if source.suffix == ".ckpt" else source
    return lineage

"""A finished run's settings and scores in one small file, which outlives its directory."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import write_bytes
from lit_rotinv.models.checkpoint import read_non_default_options
from lit_rotinv.models.migrations import migrate_data_info
from lit_rotinv.tracking.run_directory import RunDirectory
from lit_rotinv.tracking.settings import get_settings


@dataclass(frozen=True)
class Summary:
    """All that the report's tables need of one run.

    Attributes:
        variant: The model's name, with its options and augmentation.
        seed: The training seed.
        commit: The project's commit at the start of training, or "" if unknown.
        hardware: The devices that trained it.
        precision: The training precision.
        settings: The flat settings, without the seed and without paths.
        data: The fields of its `DataInfo`.
        metrics: The content of `metrics.json`.
        details: The content of `details.json`.
    """

    variant: str
    seed: int
    commit: str
    hardware: str
    precision: str
    settings: dict[str, Any]
    data: dict[str, Any]
    metrics: dict[str, Any]
    details: dict[str, Any]

    @classmethod
    def from_run(cls, run: RunDirectory) -> Self:
        """Summarize a finished run, or raise `InputError` if one of its files is corrupt."""
        record = run.read_file("run.json")
        settings = get_settings(run.read_file("config.yaml"))
        if run.has_file("best.ckpt"):
            # The model's defaults may have changed since it was trained.
            _, options = read_non_default_options(run.path / "best.ckpt")
            settings |= {f"model.options.{name}": value for name, value in options.items()}
        return cls(
            variant=record["variant"],
            seed=settings.pop("seed_everything", 0),
            commit=record.get("commit", ""),
            hardware=record["hardware"],
            precision=record.get("precision", ""),
            settings=settings,
            data=asdict(migrate_data_info(record["data"], record["format"])),
            metrics=run.read_file("metrics.json"),
            details=run.read_file("details.json"),
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the summary that `write` stored, or raise `InputError`."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: corrupt ({error})") from error

    def write(self, path: Path) -> None:
        """Write JSON with one line for each field, so that matrices stay compact."""
        lines = (
            f'"{name}": {json.dumps(value, separators=(",", ":"), default=str)}'
            for name, value in vars(self).items()
        )
        write_bytes(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

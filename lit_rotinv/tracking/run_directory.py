"""A run's directory: its files, its lock, and how its settings compare with new ones."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import atomic_path, write_bytes, write_json

# Removed in this order, so that a directory never looks finished or resumable while it is cleared.
RUN_FILES = (
    "metrics.json", "last.ckpt", "best.ckpt", "details.json", "unsent.json", "split.json",
    "split.gpkg", "split.png", "config.yaml", "run.json",
)  # fmt: skip
# A run that replaces another is trained in this subdirectory, and moves up once it is finished.
REPLACEMENT_DIRECTORY = ".replacement"
# Ends the name of a run's summary, which is kept outside its directory.
SUMMARY_SUFFIX = ".summary.json"


class RunDirectory:
    """The files of one run. `run.json` describes it, and `metrics.json` marks it as finished."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    @property
    def has_results(self) -> bool:
        """Whether the directory holds weights or scores."""
        return any(map(self.has_file, ("last.ckpt", "best.ckpt", "metrics.json")))

    def read_file(self, name: str) -> dict[str, Any]:
        """Return a JSON or YAML file of the run as plain values, or raise `InputError`."""
        path = self.path / name
        if not path.is_file():
            raise InputError(f"{path}: missing. Is {self.path} the directory of a finished run?")
        try:
            content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
        except (ValueError, yaml.YAMLError) as error:
            raise InputError(f"{path}: corrupt ({error})") from error
        if not isinstance(content, dict):
            raise InputError(f"{path}: corrupt (not a mapping)")
        return content

    def write_file(self, name: str, content: dict[str, Any]) -> None:
        """Write a JSON or YAML file atomically."""
        if name.endswith(".json"):
            write_json(self.path / name, content)
        else:
            write_bytes(self.path / name, yaml.safe_dump(content, sort_keys=False).encode())

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other jobs. The lock is released when the process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"{self.path}: another job is using this directory") from error
        with lock:
            for path in self.path.glob(".partial-*"):
                if path.is_file():
                    path.unlink()
            self.promote_replacement()
            yield

    def check_ownership(self) -> None:
        """Raise `InputError` if a file has the name of a run's file, but there is no run."""
        foreign = [name for name in RUN_FILES if self.has_file(name)]
        if foreign and not self.has_file("run.json"):
            raise InputError(
                f"{self.path / foreign[0]}: not a file of a run; choose another --run_dir"
            )

    def remove_files(self) -> None:
        """Delete the run's own files, and nothing else."""
        for name in RUN_FILES:
            (self.path / name).unlink(missing_ok=True)

    def promote_replacement(self) -> None:
        """Replace the run with its finished replacement, if any. It can be repeated if stopped."""
        replacement = RunDirectory(self.path / REPLACEMENT_DIRECTORY)
        if not replacement.has_file("metrics.json"):
            return
        (self.path / "metrics.json").unlink(missing_ok=True)
        for name in reversed(RUN_FILES):
            if replacement.has_file(name):
                with atomic_path(self.path / name) as temporary_path:
                    shutil.copyfile(replacement.path / name, temporary_path)
            else:
                (self.path / name).unlink(missing_ok=True)
        replacement.remove_files()
        shutil.rmtree(replacement.path)


def create_unique_directory(parent: Path, name: str) -> Path:
    """Create a directory that did not exist, even if other jobs try at the same time."""
    parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        try:
            path = parent / (name if number == 1 else f"{name}-{number}")
            path.mkdir()
            return path
        except FileExistsError:
            number += 1

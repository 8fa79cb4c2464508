"""The runs of a pipeline profile, each as its own `rotinv fit`."""

import itertools
import json
import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import write_bytes, write_json
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.presets import find_preset, list_presets, read_yaml_mapping
from lit_rotinv.tracking.code_fingerprint import compute_code_fingerprint
from lit_rotinv.tracking.run_directory import SUMMARY_SUFFIX, RunDirectory

log = logging.getLogger(__name__)
# In each model's directory: the runs that a sweep created, and so may replace or prune.
LISTING = "runs.txt"
# In a setting, the data directory. An experiment that uses it gets no `data.root`.
DIRECTORY_PLACEHOLDER = "<folder>"


class ProfileRun(NamedTuple):
    """One run of a profile: its model, directory name, data preset, data directory and options."""

    model: str
    name: str
    data: str
    root: Path | None
    options: list[str]

    @property
    def arguments(self) -> list[str]:
        options = [option.replace(DIRECTORY_PLACEHOLDER, str(self.root)) for option in self.options]
        root = [f"--data.root={self.root}"] if self.root and options == self.options else []
        return ["-c", self.model, "-c", self.data, *root, *options]


def expand_profile(profile: dict[str, Any], data_directory: Path) -> Iterator[ProfileRun]:
    """Yield a profile's runs.

    An experiment names `models`, a `data` preset and its `folder`, fixed `settings`, and a `grid`
    of settings whose every combination is run.
    """
    for experiment, plan in profile.items():
        grid = plan.get("grid", {})
        root = data_directory / plan["folder"] if "folder" in plan else None
        for model, *values in itertools.product(plan["models"], *grid.values()):
            point = dict(zip(grid, values, strict=True))
            labels = [f"{key.rpartition('.')[2]}={value}" for key, value in point.items()]
            name = "-".join([experiment, *labels]).replace("seed_everything", "seed")
            options = [
                f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
                for key, value in (plan.get("settings", {}) | point).items()
            ]
            yield ProfileRun(model, name, plan["data"], root, options)


@dataclass(frozen=True)
class Sweep:
    """The parameters of the pipeline, as in `params.yaml`."""

    profile: str = "quick"
    data_dir: str = "data"
    devices: int = 1
    num_nodes: int = 1
    launcher: str = ""

    @classmethod
    def from_params(cls, path: Path | None, overrides: dict[str, Any]) -> Self:
        """Return the parameters in the file at `path`, with the `overrides` that are not None."""
        params = read_yaml_mapping(path) if path else {}
        params |= {key: value for key, value in overrides.items() if value is not None}
        return cls(
            **{field.name: params[field.name] for field in fields(cls) if field.name in params}
        )

    @property
    def directory(self) -> Path:
        return Path("runs", find_preset(str(self.profile), "profile").stem)

    def list_runs(self, model: str | None = None) -> list[ProfileRun]:
        """Return the profile's runs, or those of one `model`."""
        # DVC's temporary copy of the project lacks the data, which git ignores.
        data_directory = Path(os.environ.get("DVC_ROOT", ""), Path(self.data_dir).expanduser())
        hardware = [
            f"--trainer.{key}={n}"
            for key in ("devices", "num_nodes")
            if (n := getattr(self, key)) != 1
        ]
        profile = read_yaml_mapping(find_preset(str(self.profile), "profile"))
        return [
            run._replace(options=run.options + hardware)
            for run in expand_profile(profile, data_directory)
            if model in (None, run.model)
        ]

    def write_plans(self, directory: Path) -> None:
        """Write `<model>.json` with digests of all that its runs depend on, for DVC to compare."""
        from lit_rotinv.models.registry import MODELS  # Imports torch.

        for model, path in list_presets("model").items():
            plan = {}
            preset = read_yaml_mapping(path)
            codes: dict[str, str] = {}
            for run in self.list_runs(model):
                data_preset = read_yaml_mapping(find_preset(run.data, "data"))
                class_paths = (preset["model"]["class_path"], data_preset["data"]["class_path"])
                modules = [name.rpartition(".")[0] for name in class_paths]
                if run.data not in codes:
                    codes[run.data] = compute_code_fingerprint(
                        [*modules, MODELS[model].module_name]
                    )
                plan[run.name] = {
                    "settings": compute_digest(json.dumps([preset, data_preset, run.options])),
                    "code": codes[run.data],
                    "data": _compute_directory_stamp(run.root) if run.root else None,
                }
            write_json(directory / f"{model}.json", {"profile": self.directory.name, "runs": plan})

    def _read_listing(self, model: str) -> list[str]:
        path = self.directory / model / LISTING
        names = path.read_text("utf-8").splitlines() if path.is_file() else []
        return [name for name in names if name == Path(name).name and name not in ("", "..")]

    def _write_listing(self, model: str, names: list[str]) -> None:
        write_bytes(
            self.directory / model / LISTING, "".join(f"{name}\n" for name in names).encode()
        )

    def prune(self, model: str, dry: bool = False) -> list[Path]:
        """Delete the runs that a sweep created and the profile no longer lists, and return them.

        Other files in their directories, such as notes and maps, are kept.
        """
        listed = {run.name for run in self.list_runs(model)}
        created = self._read_listing(model)
        pruned = [self.directory / model / name for name in created if name not in listed]
        if not dry:
            for path in filter(Path.is_dir, pruned):
                with RunDirectory(path).lock():
                    RunDirectory(path).remove_files()
                (path / ".lock").unlink(missing_ok=True)
                with suppress(OSError):
                    path.rmdir()
            # Written even if empty, because DVC warns of an empty output.
            self._write_listing(model, [name for name in created if name in listed])
        return pruned

    def list_commands(
        self, model: str | None, match: str
    ) -> Iterator[tuple[ProfileRun, list[str]]]:
        """Yield the `rotinv` arguments of each run whose directory matches the regex `match`."""
        for run in self.list_runs(model):
            path = self.directory / run.model / run.name
            is_foreign = (
                run.name not in self._read_listing(run.model) and RunDirectory(path).has_results
            )
            if re.search(match, path.as_posix()):
                overwrite = [] if is_foreign else ["--overwrite"]
                summary = Path("results", self.directory.name, run.model, run.name + SUMMARY_SUFFIX)
                outputs = [f"--run_dir={path}", f"--summary={summary}", *overwrite]
                yield run, ["fit", *run.arguments, *outputs]

    def execute(self, run: ProfileRun, arguments: list[str]) -> None:
        """Run one command of `list_commands` in a new process."""
        created = self._read_listing(run.model)
        if "--overwrite" in arguments and run.name not in created:
            self._write_listing(run.model, [*created, run.name])
        launcher = shlex.split(self.launcher or "")
        _run_process([*launcher, sys.executable, "-m", "lit_rotinv", *arguments])


def _run_process(command: list[str]) -> None:
    with subprocess.Popen(command) as process:
        try:
            process.wait()
        finally:
            process.terminate()
    if process.returncode:
        raise InputError("the run above did not finish; the same command resumes it")


def _compute_directory_stamp(root: Path) -> str:
    """Return a digest of the names, sizes and modification times of the files below `root`."""
    paths = sorted(
        Path(d, name) for d, _, names in os.walk(root, followlinks=True) for name in names
    )
    entries = ((path.relative_to(root), path.stat()) for path in paths if path.exists())
    return compute_digest(*(f"{name}:{s.st_size}:{s.st_mtime_ns}" for name, s in entries))

"""Lightning's logger for one MLflow run."""

import logging
import math
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from lit_rotinv.errors import InputError
from lit_rotinv.tracking.run_directory import RunDirectory
from lit_rotinv.tracking.store import Point, Store, get_project_root, sanitize_metric_name

log = logging.getLogger(__name__)
WRITE_INTERVAL_SECONDS = 2
RETRY_INTERVAL_SECONDS = 60
UNSENT_FILE = "unsent.json"


class RunLogger(Logger):
    """Writes metrics in batches, and never a step that the run logged before it was resumed.

    While the store is unreachable, metrics wait in the run's `unsent.json`. The logger does
    nothing until `attach`, which only the first process calls.
    """

    def __init__(self) -> None:
        super().__init__()
        self.store: Store | None = None
        self.run_id = ""
        self.pending: list[Point] = []
        self.last_steps: dict[str, int] = {}
        self.next_write_time = 0.0
        self.is_unreachable = False

    def attach(self, store: Store, run_id: str, directory: RunDirectory) -> None:
        """Start logging to the run `run_id`, beginning with the metrics that are still unsent."""
        self.store = store
        self.run_id = run_id
        self.directory = directory
        self.last_steps = store.get_last_steps(run_id)
        if directory.has_file(UNSENT_FILE):
            for name, value, step in directory.read_file(UNSENT_FILE)["metrics"]:
                self._add_point(name, value, step)

    @property
    def name(self) -> str:
        return "mlflow"

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the whole configuration is logged when the run starts."""

    def _add_point(self, name: str, value: float, step: int) -> None:
        key = sanitize_metric_name(name)
        if step > self.last_steps.get(key, -1) and math.isfinite(value):
            self.last_steps[key] = step
            self.pending.append((name, value, step))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.store:
            for name, value in metrics.items():
                self._add_point(name, float(value), step or 0)
            if time.monotonic() > self.next_write_time:
                self.flush()

    def log_figure(self, figure: Any, subdirectory: str, name: str) -> None:
        """Log a matplotlib figure as an artifact. It is dropped if the store is unreachable."""
        if self.store and not self.is_unreachable:
            with tempfile.TemporaryDirectory() as scratch, suppress(InputError):
                figure.savefig(Path(scratch, name))
                self.store.log_files(self.run_id, [Path(scratch, name)], subdirectory)

    def flush(self) -> None:
        """Send the pending metrics, or save them if the store is unreachable."""
        if not self.store or not self.pending:
            return
        try:
            self.store.log_metrics(self.run_id, self.pending)
        except InputError as error:
            if not self.is_unreachable:
                log.warning("Training continues, and metrics will be sent later: %s", error)
            self.is_unreachable = True
            self.next_write_time = time.monotonic() + RETRY_INTERVAL_SECONDS
            self.save_pending()
        else:
            self.pending = []
            self.is_unreachable = False
            self.next_write_time = time.monotonic() + WRITE_INTERVAL_SECONDS
            if not self.directory.has_file("metrics.json"):
                (self.directory.path / UNSENT_FILE).unlink(missing_ok=True)

    def save_pending(self) -> None:
        """Write the pending metrics to `unsent.json`, which marks the MLflow run as incomplete."""
        self.directory.write_file(UNSENT_FILE, {"metrics": self.pending})

    def finalize(self, status: str) -> None:
        """Persist the pending metrics. The run goes on to testing, and `fit` sets its status."""
        if self.is_unreachable:
            self.save_pending()
        elif status != "failed":
            self.flush()


def get_git_tags() -> dict[str, str]:
    """Return the project's commit, if it has one, and whether files differ from it."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        process = subprocess.run(
            command, cwd=get_project_root(), capture_output=True, text=True, check=True
        )
        commit, _, dirty = process.stdout.strip().partition("-")
        return {"mlflow.source.git.commit": commit, "git_dirty": str(bool(dirty))}
    return {}

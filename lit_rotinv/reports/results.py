"""Finished runs, grouped so that only seeds are averaged."""

import json
import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.errors import InputError
from lit_rotinv.models.registry import MODELS
from lit_rotinv.tracking.run_directory import REPLACEMENT_DIRECTORY, SUMMARY_SUFFIX, RunDirectory
from lit_rotinv.tracking.summary import Summary

log = logging.getLogger(__name__)
ABLATION_KEYS = ("model.options.sigma_set", "model.options.patch_size")
MAX_SHORT_LABEL_LENGTH = 36
# Labels prefer these settings, in this order.
LABEL_PREFIXES = ("model.options.", "model.optimizer", "trainer.max_")


@dataclass(eq=False)
class Result:
    """The runs of one configuration on the same data, by seed."""

    label: str
    data: DataInfo
    settings: dict[str, Any]
    runs: dict[int, Summary]
    paths: dict[int, Path]

    @property
    def hardware(self) -> str:
        return "; ".join(sorted({run.hardware for run in self.runs.values()}))

    @property
    def model_name(self) -> str:
        return str(self.settings["model.name"])

    @property
    def train_size(self) -> int:
        return self.data.sizes["train"]

    @property
    def first_run_path(self) -> Path:
        return self.paths[min(self.paths)]

    @property
    def is_ablation(self) -> bool:
        return any(key in self.settings for key in ABLATION_KEYS)

    @property
    def has_angle_sweep(self) -> bool:
        return all(details.get("angles") for details in self.details)

    @property
    def learning_curves(self) -> list[dict[str, list[float]]]:
        """The curves of the seeds that were validated more than once."""
        curves = [details.get("learning_curve") for details in self.details]
        return [curve for curve in curves if curve and len(curve["steps"]) > 1]

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [self.runs[seed].metrics for seed in sorted(self.runs)]

    @property
    def details(self) -> list[dict[str, Any]]:
        return [self.runs[seed].details for seed in sorted(self.runs)]

    def get_values(self, key: str, factor: float = 1) -> list[float]:
        """Return a metric for each seed that has it. `{score}` stands for accuracy or miou."""
        key = key.replace("{score}", self.data.score_name)
        return [factor * metrics[key] for metrics in self.metrics if key in metrics]

    def compute_mean(self, key: str, factor: float = 1) -> float:
        return statistics.fmean(self.get_values(key, factor))

    def compute_mean_curve(self, key: str, factor: float = 1) -> dict[int, float]:
        """Return the mean of `scores` or `changed_percent` at each angle of the sweep."""
        curves = zip(self.details[0]["angles"], *(d[key] for d in self.details), strict=True)
        return {angle: factor * statistics.fmean(values) for angle, *values in curves}


def collect_results(directories: Sequence[Path]) -> dict[str, list[Result]]:
    """Return the results of the runs and summaries below `directories`, by data set name.

    Raises:
        InputError: There is no finished run, or a run's file is corrupt.
    """
    groups: dict[str, Result] = {}
    for path, summary in _read_summaries(directories):
        data = DataInfo(**summary.data)
        key = json.dumps([data.fingerprint, summary.settings], sort_keys=True, default=str)
        result = groups.setdefault(key, Result(summary.variant, data, summary.settings, {}, {}))
        if result.paths.setdefault(summary.seed, path) == path:
            result.runs[summary.seed] = summary
        else:
            log.info("%s repeats %s, and is left out.", path, result.paths[summary.seed])
    if not groups:
        raise InputError(f"{', '.join(map(str, directories))}: no finished run is there")
    return _group_by_data(list(groups.values()))


def _read_summaries(directories: Sequence[Path]) -> Iterator[tuple[Path, Summary]]:
    for run in _find_finished_runs(directories):
        yield run.path, Summary.from_run(run)
    for path in sorted({p.resolve() for d in directories for p in d.rglob(f"*{SUMMARY_SUFFIX}")}):
        yield path, Summary.read(path)


def _find_finished_runs(directories: Sequence[Path]) -> Iterator[RunDirectory]:
    paths = {p.parent.resolve() for directory in directories for p in directory.rglob("run.json")}
    # A finished replacement is still there only if its promotion was interrupted.
    for path in sorted({p.parent if p.name == REPLACEMENT_DIRECTORY else p for p in paths}):
        candidates = map(RunDirectory, (path / REPLACEMENT_DIRECTORY, path))
        if run := next((run for run in candidates if run.has_file("metrics.json")), None):
            yield run
        else:
            log.info("%s is not finished, and is left out.", path)


def _group_by_data(results: list[Result]) -> dict[str, list[Result]]:
    model_order = {name: index for index, name in enumerate(MODELS)}
    results.sort(key=lambda r: (r.train_size, model_order.get(r.model_name, len(MODELS)), r.label))
    by_data = defaultdict(list)
    # Unrelated data sets can have the same name.
    signatures: dict[str, list[tuple[str, list[str]]]] = defaultdict(list)
    for result in results:
        name = result.data.name
        signature = (result.data.task, result.data.classes)
        if signature not in signatures[name]:
            signatures[name].append(signature)
        index = signatures[name].index(signature)
        by_data[f"{name} ({index + 1})" if index else name].append(result)
    for group in by_data.values():
        _disambiguate_labels(group)
    return dict(sorted(by_data.items()))


def _format_setting(key: str, value: Any) -> str:
    return f"{key.rpartition('.')[2]}={value}"


def _list_distinguishing_settings(result: Result, others: list[Result]) -> list[str]:
    """Return settings of `result`, each of which separates it from more of `others`."""

    def get_rank(key: str) -> int:
        matches = (index for index, prefix in enumerate(LABEL_PREFIXES) if key.startswith(prefix))
        return next(matches, len(LABEL_PREFIXES))

    words = []
    for key in sorted(result.settings, key=get_rank):
        value = result.settings[key]
        remaining = [other for other in others if other.settings.get(key, ...) == value]
        if len(remaining) < len(others):
            words.append(_format_setting(key, value))
            others = remaining
    return words


def _disambiguate_labels(results: list[Result]) -> None:
    """Append to equal labels the settings that are needed to distinguish their results."""
    groups = defaultdict(list)
    for result in results:
        groups[result.label, result.train_size].append(result)
    for group in groups.values():
        if len(group) == 1:
            continue
        for result in group:
            others = [other for other in group if other is not result]
            words = _list_distinguishing_settings(result, others)
            if any(other.settings == result.settings for other in others) or not words:
                words.append(f"data {result.data.fingerprint[:6]}")
            result.label += f" ({', '.join(words)})"


def assign_short_labels(results: list[Result]) -> dict[str, Result]:
    """Key `results` by model name, plus only the settings that are needed to distinguish them."""
    labeled: dict[str, Result] = {}
    for result in results:
        others = [r for r in results if r.model_name == result.model_name and r is not result]
        name = result.model_name.rpartition(".")[2]
        label = " ".join([name, *_list_distinguishing_settings(result, others)])
        if len(label) > MAX_SHORT_LABEL_LENGTH:
            label = label[: MAX_SHORT_LABEL_LENGTH - 1] + "…"
        labeled[f"{label} #{len(labeled) + 1}" if label in labeled else label] = result
    return labeled


def select_common_train_size(results: list[Result]) -> list[Result]:
    """Return the results at the most frequent training size, without the ablations."""
    candidates = [result for result in results if not result.is_ablation] or results
    counts = Counter(result.train_size for result in candidates)
    size = max(counts, key=lambda size: (counts[size], size))
    return [result for result in candidates if result.train_size == size]

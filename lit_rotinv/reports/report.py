"""Assembling the report: its page, CSV files and figures, in a directory and in MLflow."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import write_bytes, write_json
from lit_rotinv.io.text import escape_markdown, format_csv
from lit_rotinv.plotting import save_figure
from lit_rotinv.reports.cells import (
    Measurement,
    Row,
    align_columns,
    format_rows_as_csv,
    format_rows_as_markdown,
)
from lit_rotinv.reports.claims import tabulate_claims
from lit_rotinv.reports.filters import plot_filter_banks
from lit_rotinv.reports.papers import is_whole_deepglobe
from lit_rotinv.reports.results import Result, collect_results
from lit_rotinv.reports.tables import (
    TABLES,
    append_sweep_columns,
    get_csv_rows,
    tabulate_rotation_drop,
)

PREFACE = (
    "Scores are on the test set: the mean ± standard deviation over seeds. Drop is relative to the "
    "upright score, and Changed is the share of predictions that a right angle changes. Other "
    "angles are tested on a subset, and on scenes only inside the inscribed disc, so an any-angle "
    "score is comparable only with that subset's own score at 0°."
)
PAPER_NOTE = (
    "A paper's value (Dhar's Tables 3 to 5, Kumar's I and II) stands beside the run that repeats "
    "its experiment. Dhar trained for 1,200 epochs on digits and 350 on scenes, and reports the "
    "mean of his best runs; the files of seeds and budget show what these runs had."
)
VERDICT_NOTE = (
    "Here is the experiment that supports the claim least, with its 95% interval over seeds. A "
    "claim is reproduced if the mean supports it. It is contradicted if the whole interval does "
    "not and, for a claim of accuracy, the runs had the paper's data and epochs."
)
DATA_NOTES = {
    "synthetic_scenes": "These scenes are synthetic. Their scores say nothing about real land.",
    "rotated_mnist_generated": "Generated from MNIST: not the test set of published scores.",
}
SUMMARY_TABLES = ("rotation_drop", "angle_sweep")
ANGLE_COLUMNS = ("run", "angle", "score", "changed_percent")
CSV_ONLY_TABLES = ("not_run", "class_shares", "stability", "seeds")
MAX_MLFLOW_NOTE_LENGTH = 7500


@dataclass
class _ReportWriter:
    """Writes files into `directory`, and collects the paragraphs of the page and its summary."""

    directory: Path
    page: list[str] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)

    def _reserve_path(self, stem: str, suffix: str) -> Path:
        stem = re.sub(r"[^\w-]+", "_", stem)
        # Distinct names can be equal once their punctuation is replaced.
        while (path := self.directory / f"{stem}{suffix}") in self.paths:
            stem += "_"
        self.paths.append(path)
        return path

    def write_markdown(self, stem: str, paragraphs: list[str]) -> None:
        content = ("\n\n".join(paragraphs) + "\n").encode(errors="surrogateescape")
        write_bytes(self._reserve_path(stem, ".md"), content)

    def write_csv(self, stem: str, rows: list[Row], header: Sequence[str] = ()) -> Path:
        path = self._reserve_path(stem, ".csv")
        write_bytes(path, format_rows_as_csv(rows) if rows else format_csv([header]))
        return path

    def add_figure(self, stem: str, description: str, figure: Figure) -> None:
        path = self._reserve_path(stem, ".png")
        save_figure(figure, path)
        self.page.append(f"![{escape_markdown(description)}]({path.name})")

    def add_tables(self, name: str, results: list[Result]) -> None:
        heading = [f"## {escape_markdown(name)}", *_get_data_notes(results[0])]
        self.page += heading
        self.summary += heading
        links = []
        for key, (title, tabulate_rows) in TABLES.items():
            if not (rows := tabulate_rows(results)):
                continue
            path = self.write_csv(f"{name}-{key}", get_csv_rows(key, rows, results))
            if key in CSV_ONLY_TABLES:
                links.append(f"- [{title}]({path.name})")
            else:
                table = format_rows_as_markdown(rows)
                self.page += [f"### {title}", table]
                self.summary += [table] if key in SUMMARY_TABLES else []
        self.page += ["### In CSV files", "\n".join(links)]

    def add_figures(self, name: str, results: list[Result]) -> None:
        from lit_rotinv.reports.figures import generate_figures  # Imports Lightning.

        self.page.append("### Figures")
        for key, figure in generate_figures(results):
            self.add_figure(f"{name}-{key}", key, figure)


def write_report(
    run_directories: Sequence[Path], output_directory: Path, tables_only: bool = False
) -> str:
    """Write `report.md`, its CSV files and its figures, and log them as an MLflow run.

    Args:
        run_directories: Directories that are searched recursively for finished runs.
        output_directory: Receives the files.
        tables_only: If True, there are no figures and no MLflow run.

    Returns:
        The main tables as Markdown.

    Raises:
        InputError: There is no finished run, or `output_directory` is that of a run.
    """
    if (output_directory / "run.json").exists():
        raise InputError(
            f"{output_directory}: is a run's directory, whose metrics.json the report would replace"
        )
    by_data = collect_results(run_directories)
    all_results = [result for results in by_data.values() for result in results]
    drop_rows: list[Row] = [
        {"Data": name, **row}
        for name, results in by_data.items()
        for row in append_sweep_columns(tabulate_rotation_drop(results), results)
    ]
    writer = _ReportWriter(output_directory)
    writer.page += ["# Results", _describe_origin(run_directories, all_results), PREFACE]
    if any("Paper %" in row for row in drop_rows):
        writer.page.append(PAPER_NOTE)
    if claims := tabulate_claims(all_results):
        writer.page += ["## What reproduced", format_rows_as_markdown(claims), VERDICT_NOTE]
    for name, results in by_data.items():
        writer.add_tables(name, results)
        if not tables_only:
            writer.add_figures(name, results)
    if not tables_only:
        writer.page.append("## Filter banks")
        writer.add_figure("filter_banks", "filter banks", plot_filter_banks())
    by_key = {
        f"{name} {result.train_size} {result.label}": result
        for name, results in by_data.items()
        for result in results
    }
    writer.write_markdown("report", writer.page)
    writer.write_markdown("rotation_drop", writer.summary)
    writer.write_csv("rotation_drop", drop_rows)
    writer.write_csv("by_angle", list(_generate_angle_rows(by_key)), ANGLE_COLUMNS)
    write_json(output_directory / "metrics.json", {k: _get_means(r) for k, r in by_key.items()})
    if not tables_only:
        _log_to_mlflow(writer, drop_rows)
    return "\n\n".join(writer.summary)


def _describe_origin(directories: Sequence[Path], results: list[Result]) -> str:
    seconds = [value for result in results for value in result.get_values("train/seconds")]
    command = shlex.join(["rotinv", "report", *map(str, directories)])
    return (
        f"Written by “{escape_markdown(command)}” from {len(seconds)} run(s), which trained for "
        f"{sum(seconds) / 60:.0f} minutes in all."
    )


def _get_data_notes(result: Result) -> list[str]:
    data = result.data
    scene_count = sum(data.sizes.values())
    if data.name == "deepglobe" and not is_whole_deepglobe(result):
        return [
            f"{scene_count} scenes, where DeepGlobe has 803 of 2448×2448 pixels. "
            "Scores on fewer or shrunken scenes are not comparable with published ones, Dhar's too."
        ]
    return [DATA_NOTES[data.name]] if data.name in DATA_NOTES else []


def _get_means(result: Result) -> dict[str, float]:
    keys = (result.data.score_name, "drop_percent", "changed_percent")
    return {key: result.compute_mean(f"test/{key}") for key in keys}


def _generate_angle_rows(results: dict[str, Result]) -> Iterator[Row]:
    for key, result in results.items():
        if result.has_angle_sweep:
            changed = result.compute_mean_curve("changed_percent")
            for angle, score in result.compute_mean_curve("scores", 100).items():
                cells = (key, angle, Measurement([score], 3), Measurement([changed[angle]], 3))
                yield dict(zip(ANGLE_COLUMNS, cells, strict=True))


def _log_to_mlflow(writer: _ReportWriter, drop_rows: list[Row]) -> None:
    from lit_rotinv.tracking.logger import get_git_tags  # Imports Lightning and MLflow.
    from lit_rotinv.tracking.store import Store

    store = Store()
    tags = get_git_tags() | {
        "task": "report",
        "mlflow.source.name": "rotinv report",
        # The UI shows this on the run's first page.
        "mlflow.note.content": "\n\n".join(writer.summary)[:MAX_MLFLOW_NOTE_LENGTH],
    }
    run_id = store.start_run(f"report · {writer.directory.resolve().name}", tags, {})
    columns = zip(*align_columns(drop_rows), strict=True)
    table = {str(title): list(map(str, cells)) for title, *cells in columns}
    store.log_table(run_id, "rotation_drop.json", table)
    store.log_files(run_id, writer.paths)
    store.finish_run(run_id, "FINISHED")

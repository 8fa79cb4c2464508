"""Rewrites every table of scores in the README and the manual from the run summaries."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_rotinv.presets import read_yaml_mapping
from lit_rotinv.reports.cells import Cell, Measurement, Row, format_rows_as_markdown
from lit_rotinv.reports.claims import tabulate_claims
from lit_rotinv.reports.papers import find_entry, get_scores
from lit_rotinv.reports.report import write_report
from lit_rotinv.reports.results import Result, collect_results
from lit_rotinv.tracking.run_directory import SUMMARY_SUFFIX

SUMMARY_DIRECTORY = Path("results/laptop")
TABLE_DEFINITIONS = Path("results/tables.yaml")
REPORT_DIRECTORY = Path("docs/results")
PAGES = (Path("README.md"), Path("docs/results.md"), Path("docs/papers.md"))
TABLE_PATTERN = re.compile(r"(<!-- make results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _get_paper_score(result: Result) -> Cell:
    score, _ = get_scores(find_entry(result))
    return "" if score is None else Measurement([score])


def _select_percentage(key: str) -> Callable[[Result], Cell]:
    return lambda result: Measurement(result.get_values(key, 100))


COLUMNS: dict[str, Callable[[Result], Cell]] = {
    "Score %": lambda result: Measurement(result.get_values("test/{score}", 100), 1),
    "Validation %": _select_percentage("val/{score}"),
    "Accuracy %": _select_percentage("test/accuracy"),
    "mIoU %": _select_percentage("test/miou"),
    "Right angles %": _select_percentage("test/{score}_right_angles"),
    "Subset at 0° %": _select_percentage("test/{score}_any_angle_upright"),
    "Subset at any angle %": _select_percentage("test/{score}_any_angle"),
    "Paper %": _get_paper_score,
    "Changed by a right angle %": lambda result: Measurement(
        [max(result.get_values("test/changed_percent"))], 3
    ),
    "Steps": lambda result: round(result.compute_mean("train/steps")),
    # Every seed does the same work, and other load on the machine only adds to its time.
    "Training minutes": lambda result: Measurement(
        [min(result.get_values("train/seconds", 1 / 60))], 1
    ),
    "Seeds": lambda result: len(result.runs),
}


def find_result(results: list[Result], run_name: str) -> Result:
    """Return the result that includes the run `<model>/<run>`, with all its other seeds."""
    path = (SUMMARY_DIRECTORY / (run_name + SUMMARY_SUFFIX)).resolve()
    for result in results:
        if path in result.paths.values():
            return result
    raise FileNotFoundError(f"{TABLE_DEFINITIONS}: {run_name} has no summary")


def tabulate_runs(definition: dict[str, Any], results: list[Result]) -> list[Row]:
    """Return the rows of one table of `TABLE_DEFINITIONS`."""
    group_title, row_title, *titles = definition["columns"]
    rows: list[Row] = []
    for group, run_names in definition["rows"].items():
        for index, (label, run_name) in enumerate(run_names.items()):
            result = find_result(results, run_name)
            cells = {title: COLUMNS[title](result) for title in titles}
            rows.append({group_title: "" if index else group, row_title: label} | cells)
    return rows


def generate_files() -> dict[Path, bytes]:
    """Return the content of each file that is generated, wholly or in part."""
    with tempfile.TemporaryDirectory() as scratch:
        write_report([SUMMARY_DIRECTORY], Path(scratch), tables_only=True)
        paths = [Path(scratch, "report.md"), *Path(scratch).glob("*-*.csv")]
        files = {REPORT_DIRECTORY / path.name: path.read_bytes() for path in paths}
    results = [r for group in collect_results([SUMMARY_DIRECTORY]).values() for r in group]
    definitions = read_yaml_mapping(TABLE_DEFINITIONS)

    def replace_table(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        is_verdicts = name == "verdicts"
        rows = (
            tabulate_claims(results) if is_verdicts else tabulate_runs(definitions[name], results)
        )
        return f"{start}{format_rows_as_markdown(rows)}\n{end}"

    for page in PAGES:
        files[page] = TABLE_PATTERN.sub(replace_table, page.read_text("utf-8")).encode()
    return files


def main() -> None:
    files = generate_files()
    shutil.rmtree(REPORT_DIRECTORY, ignore_errors=True)
    REPORT_DIRECTORY.mkdir()
    for path, content in files.items():
        path.write_bytes(content)


if __name__ == "__main__":
    main()

"""The report's tables for one data set."""

import json
from collections.abc import Callable

import torch

from lit_rotinv.evaluation.rotations import PERTURBATIONS
from lit_rotinv.evaluation.scores import bootstrap_paired_difference
from lit_rotinv.reports import papers
from lit_rotinv.reports.cells import Measurement, Row
from lit_rotinv.reports.results import Result

SCORE_TITLES = {"accuracy": "Accuracy", "miou": "mIoU"}
TABULATED_ANGLES = (30, 45, 60, 90)


def _get_name_cells(result: Result) -> Row:
    return {"Model": result.label, "Train": result.train_size}


def _get_metric_cells(result: Result, columns: dict[str, tuple[str, int, int]]) -> Row:
    """Return the cells that `result` has, of `columns` given as (metric, factor, digits)."""
    return {
        title: Measurement(values, digits)
        for title, (key, factor, digits) in columns.items()
        if (values := result.get_values(key, factor))
    }


def _get_drop_cells(result: Result) -> Row:
    columns = {
        f"{SCORE_TITLES[result.data.score_name]} %": ("test/{score}", 100, 2),
        "Right angles %": ("test/{score}_right_angles", 100, 2),
        "Drop %": ("test/drop_percent", 1, 2),
        "Changed %": ("test/changed_percent", 1, 3),
    }
    return _get_name_cells(result) | _get_metric_cells(result, columns)


def _get_sweep_cells(result: Result) -> Row:
    """Return the any-angle score, after the 0° score of the same samples and pixels."""
    if not result.has_angle_sweep:
        return {}
    subset_size = result.compute_mean("test/any_angle_size")
    return {
        "Any angle % subset": f"on {subset_size:.0f} of {result.compute_mean('test/size'):.0f}",
        "Subset at 0° %": Measurement([100 * details["scores"][0] for details in result.details]),
        "Any angle %": Measurement(result.get_values("test/{score}_any_angle", 100)),
    }


def _get_paper_cells(entry: papers.Entry | None) -> Row:
    scores = zip(("Paper %", "Paper, right angles %"), papers.get_scores(entry), strict=True)
    return {title: Measurement([value]) for title, value in scores if value is not None}


def tabulate_rotation_drop(results: list[Result]) -> list[Row]:
    """Dhar's Tables 3, 4 and 5 in one, on the whole test set."""
    return [_get_drop_cells(r) | _get_paper_cells(papers.find_entry(r)) for r in results]


def append_sweep_columns(rows: list[Row], results: list[Result]) -> list[Row]:
    """Add the angle sweep's scores to `rows`, which has one row for each of `results`."""
    return [row | _get_sweep_cells(result) for row, result in zip(rows, results, strict=True)]


def tabulate_angle_sweep(results: list[Result]) -> list[Row]:
    """The scores and changed predictions on the subset that is tested at all angles."""
    rows = []
    for result in results:
        if not (cells := _get_sweep_cells(result)):
            continue
        row = _get_name_cells(result) | {"Subset": cells.pop("Any angle % subset")} | cells
        for angle in TABULATED_ANGLES:
            values = result.get_values(f"test/changed_percent_{angle}") or [
                details["changed_percent"][details["angles"].index(angle)]
                for details in result.details
                if angle in details["angles"]
            ]
            row[f"Changed at {angle}° %"] = Measurement(values) if values else ""
        rows.append(row)
    return [{key: x for key, x in row.items() if any(r[key] for r in rows)} for row in rows]


def tabulate_missing_experiments(results: list[Result]) -> list[Row]:
    """The rest of the papers' tables for this data set."""
    repeated = {papers.find_entry(result) for result in results}
    return [
        {"Model": entry.model, "Experiment": entry.description, **_get_paper_cells(entry)}
        for entry in papers.PUBLISHED
        if entry.data == results[0].data.name and entry not in repeated
    ]


def tabulate_seeds(results: list[Result]) -> list[Row]:
    """Each seed's score, the training budget, and every setting that its label may omit."""
    return [
        _get_name_cells(result)
        | {
            "Each seed %": ", ".join(f"{x:.2f}" for x in result.get_values("test/{score}", 100)),
            "Parameters": result.metrics[0]["parameters"],
            "Steps": result.metrics[0]["train/steps"],
            "Batch": result.settings.get("data.batch_size", ""),
            "Minutes": Measurement([result.compute_mean("train/seconds") / 60], 1),
            "Hardware": result.hardware,
            "Commit": ", ".join(sorted({run.commit[:7] for run in result.runs.values()})),
            "Settings": json.dumps(result.settings, sort_keys=True, default=str),
        }
        for result in results
    ]


def tabulate_sigma_sets(results: list[Result]) -> list[Row]:
    """Dhar's Table 2, with the learned σ beside it."""
    set_key = "model.options.sigma_set"
    learn_key = "model.options.learn_sigma"
    schmid_results = [result for result in results if result.model_name == "nin_schmid"]
    sizes = {r.train_size for r in schmid_results if r.settings.keys() & {set_key, learn_key}}
    rows = []
    for result in schmid_results:
        if result.train_size in sizes:
            suffix = ", then learned" if result.settings.get(learn_key) else ""
            row = _get_name_cells(result)
            row["σ set"] = f"{result.settings.get(set_key, papers.DEFAULT_SIGMA_SET)}{suffix}"
            row["Accuracy %"] = Measurement(result.get_values("test/accuracy", 100))
            row |= _get_paper_cells(papers.find_entry(result))
            row.pop("Paper, right angles %", None)
            rows.append(row)
    return rows


def tabulate_pooling(results: list[Result]) -> list[Row]:
    """Kumar's Tables I and II, and the patch sizes."""
    columns = {
        "Macro F1": ("test/macro_f1", 1, 4),
        "Macro precision": ("test/macro_precision", 1, 4),
    }
    return [
        _get_drop_cells(result)
        | _get_metric_cells(result, columns)
        | {"Parameters": result.metrics[0]["parameters"]}
        | _get_paper_cells(papers.find_entry(result))
        for result in _select_kumar_results(results)
    ]


def _select_kumar_results(results: list[Result]) -> list[Result]:
    return [result for result in results if result.model_name.startswith(("pool_", "sift_"))]


def tabulate_class_iou(results: list[Result]) -> list[Row]:
    """The IoU of each class that is present or predicted."""
    return [
        _get_name_cells(r)
        | _get_metric_cells(r, {f"{c} %": (f"test/iou/{c}", 100, 1) for c in r.data.classes})
        for r in results
        if r.data.is_segmentation
    ]


def tabulate_paired_differences(results: list[Result]) -> list[Row]:
    """Each segmenter against the standard U-Net on the same scenes, over their common seeds."""
    baselines = [result for result in results if result.model_name == "unet"]
    return [
        row
        for index, baseline in enumerate(baselines)
        for result in results
        if result not in baselines[: index + 1] and (row := _compare_paired(result, baseline))
    ]


def _compare_paired(result: Result, baseline: Result) -> Row:
    seeds = sorted(result.runs.keys() & baseline.runs.keys())
    if not seeds or result.data.fingerprint != baseline.data.fingerprint:
        return {}
    first, second = (
        torch.tensor([r.runs[seed].details["scene_confusions"] for seed in seeds])
        for r in (result, baseline)
    )
    # One matrix is a single scene, or the sum over too many; neither can be resampled.
    if first.shape != second.shape or first.shape[1] < 2:
        return {}
    interval = bootstrap_paired_difference(first, second, result.data.scored_indices)
    row: Row = {"Model": result.label, "Against": baseline.label, "Seeds": len(seeds)}
    for title, value in zip(("mIoU difference", "95% from", "95% to"), interval, strict=True):
        row[title] = Measurement([100 * value], signed=True)
    return row


def tabulate_class_fractions(results: list[Result]) -> list[Row]:
    """Dhar's Table 7.1, over the training split."""
    data = results[0].data
    if not data.is_segmentation:
        return []
    rows = []
    for name, count in zip(data.classes, data.class_counts, strict=True):
        row: Row = {"Class": name, "Share %": Measurement([100 * count / sum(data.class_counts)])}
        if data.name == "deepglobe" and name in papers.CLASS_PERCENTAGES:
            row["Paper, all scenes %"] = Measurement([papers.CLASS_PERCENTAGES[name]])
        rows.append(row)
    return rows


def tabulate_stability(results: list[Result]) -> list[Row]:
    """Changes under perturbations, which can flip a canonical frame although it is exact."""
    columns = {f"Changed by {x} %": (f"test/changed_percent_{x}", 1, 2) for x in PERTURBATIONS}
    return [
        _get_name_cells(result) | cells
        for result in results
        if (cells := _get_metric_cells(result, columns))
    ]


# The suffix of each table's CSV file, its heading, and its function.
TABLES: dict[str, tuple[str, Callable[[list[Result]], list[Row]]]] = {
    "rotation_drop": ("Rotation drop", tabulate_rotation_drop),
    "angle_sweep": ("Any angle, on a subset of the test set", tabulate_angle_sweep),
    "not_run": ("Published, and not run here", tabulate_missing_experiments),
    "sigma_sets": ("Schmid σ sets, beside Dhar's Table 2", tabulate_sigma_sets),
    "pooling": ("Pooling and SIFT, beside Kumar's Tables I and II", tabulate_pooling),
    "paired_differences": (
        "Paired differences, bootstrapped over scenes",
        tabulate_paired_differences,
    ),
    "class_iou": ("IoU by class", tabulate_class_iou),
    "class_shares": ("Class shares", tabulate_class_fractions),
    "stability": ("Changes under slight noise and a one-pixel shift", tabulate_stability),
    "seeds": ("Seeds and budget", tabulate_seeds),
}


def get_csv_rows(key: str, rows: list[Row], results: list[Result]) -> list[Row]:
    """Return the `rows` of the table `key`, with the columns that only its CSV file has."""
    if key == "pooling":
        return append_sweep_columns(rows, _select_kumar_results(results))
    return append_sweep_columns(rows, results) if key == "rotation_drop" else rows

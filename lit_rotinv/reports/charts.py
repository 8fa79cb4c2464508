"""Figures of the stored scores. They need neither the models nor the data."""

import json
from collections import defaultdict
from collections.abc import Iterator

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_rotinv.evaluation.figures import plot_confusion
from lit_rotinv.plotting import escape_mathtext
from lit_rotinv.reports.results import Result, assign_short_labels, select_common_train_size
from lit_rotinv.reports.tables import SCORE_TITLES

MAX_CONFUSION_CLASSES = 100


def generate_charts(results: list[Result]) -> Iterator[tuple[str, Figure]]:
    """Yield each chart that has more than one point, with its file name."""
    compared = select_common_train_size(results)
    if len(compared) > 1:
        yield "drop_by_model", plot_drop_by_model(compared)
    if swept := [result for result in compared if result.has_angle_sweep]:
        yield "score_by_angle", plot_score_by_angle(swept)
    if validated := [result for result in compared if result.learning_curves]:
        yield "learning_curves", plot_learning_curves(validated)
    curves = _group_by_configuration(results)
    if any(len({point.train_size for point in points}) > 1 for points in curves):
        yield "score_by_size", plot_score_by_size(curves)


def generate_confusion_figures(results: list[Result]) -> Iterator[tuple[str, Figure]]:
    """Yield the upright confusion matrix of each compared result, summed over its seeds."""
    for label, result in assign_short_labels(select_common_train_size(results)).items():
        if len(result.data.classes) <= MAX_CONFUSION_CLASSES:
            confusion = torch.tensor([details["confusion"] for details in result.details]).sum(0)
            title = label + f", sum of {len(result.runs)} seeds" * (len(result.runs) > 1)
            yield f"confusion-{label}", plot_confusion(confusion, result.data.classes, title)


def _style_axes(axes: Axes) -> None:
    axes.grid(alpha=0.3)
    colors = [colormaps["tab10"](index) for index in range(10)]
    axes.set_prop_cycle(color=colors * 2, linestyle=["-"] * 10 + ["--"] * 10)


def _format_title(result: Result) -> str:
    return escape_mathtext(f"{result.data.name}, {result.train_size} training images")


def _format_score_title(result: Result) -> str:
    return f"{SCORE_TITLES[result.data.score_name]} (%)"


def plot_score_by_angle(results: list[Result]) -> Figure:
    """Plot the score and the changed predictions of the angle sweep's subset."""
    figure = Figure((9, 6), layout="constrained")
    score_axes, change_axes = figure.subplots(2, sharex=True)
    for axes, key, factor in ((score_axes, "scores", 100), (change_axes, "changed_percent", 1)):
        _style_axes(axes)
        for label, result in assign_short_labels(results).items():
            curve = result.compute_mean_curve(key, factor)
            size = result.compute_mean("test/any_angle_size")
            text = escape_mathtext(f"{label} (n={size:.0f})")
            axes.plot([*curve, 360], [*curve.values(), curve[0]], label=text)
    score_axes.set_title(f"{_format_title(results[0])}: a subset of n test images")
    score_axes.set_ylabel(_format_score_title(results[0]))
    change_axes.set(
        xlabel="Rotation of the test images (degrees)",
        ylabel="Predictions changed from 0° (%)",
        xticks=range(0, 361, 45),
        xlim=(0, 360),
    )
    figure.legend(handles=list(score_axes.lines), loc="outside right upper", fontsize=8)
    return figure


def plot_learning_curves(results: list[Result]) -> Figure:
    """Plot the validation score and the training loss by step, with a line for each seed."""
    figure = Figure((9, 6), layout="constrained")
    score_axes, loss_axes = figure.subplots(2, sharex=True)
    _style_axes(score_axes)
    loss_axes.grid(alpha=0.3)
    lines = []
    for label, result in assign_short_labels(results).items():
        lines += score_axes.plot([], [], label=escape_mathtext(label))
        style = {"color": lines[-1].get_color(), "linestyle": lines[-1].get_linestyle()}
        for curve in result.learning_curves:
            score_axes.plot(curve["steps"], [100 * x for x in curve["scores"]], **style)
            loss_axes.plot(curve["steps"], curve["losses"], **style)
    score_axes.set_title(_format_title(results[0]))
    score_axes.set_ylabel(f"Validation: {_format_score_title(results[0])}")
    loss_axes.set(xlabel="Training step", ylabel="Training loss")
    figure.legend(handles=lines, loc="outside right upper", fontsize=8)
    return figure


def plot_drop_by_model(results: list[Result]) -> Figure:
    """Dhar's Figure 6, beside the score and the percentage of changed predictions."""
    labels = [escape_mathtext(label) for label in assign_short_labels(results)]
    columns = {
        _format_score_title(results[0]): [r.compute_mean("test/{score}", 100) for r in results]
    }
    changed = [result.compute_mean("test/changed_percent") for result in results]
    title = _format_title(results[0])
    if any(changed):
        columns["Drop at right angles (%)"] = [r.compute_mean("test/drop_percent") for r in results]
        columns["Changed predictions (%)"] = changed
    else:
        title += "\nNo prediction changes at right angles"
    figure = Figure((4 + 2 * len(columns), 1.4 + 0.3 * len(results)), layout="constrained")
    figure.suptitle(title)
    (axes_row,) = figure.subplots(1, len(columns), sharey=True, squeeze=False)
    for axes, (column_title, means) in zip(axes_row, columns.items(), strict=True):
        axes.bar_label(axes.barh(labels, means), fmt=" {:z.2f} ", fontsize=8)
        axes.set(xlabel=column_title, ylim=(len(results) - 0.5, -0.5))
        axes.margins(x=0.3)
    return figure


def _group_by_configuration(results: list[Result]) -> list[list[Result]]:
    """Group the results that differ only in their training size and budget."""
    groups: dict[tuple[str, int], list[Result]] = defaultdict(list)
    for result in results:
        if not result.is_ablation:
            settings = {
                key: value
                for key, value in result.settings.items()
                if key.startswith(("model.name", "model.options.", "data.rotation", "data.shift"))
                or (key == "data.distortion" and value)
            }
            key = json.dumps(settings, sort_keys=True, default=str)
            # Another result of the same size differs in a training setting: it is another curve.
            repeat_count = 0
            while any(r.train_size == result.train_size for r in groups[key, repeat_count]):
                repeat_count += 1
            groups[key, repeat_count].append(result)
    return list(groups.values())


def plot_score_by_size(curves: list[list[Result]]) -> Figure:
    """Dhar's Tables 3 and 4, or his Figure 7.1, as curves."""
    figure = Figure((9, 4.2), layout="constrained")
    axes = figure.subplots()
    _style_axes(axes)
    lines = []
    for label, points in zip(assign_short_labels([c[0] for c in curves]), curves, strict=True):
        sizes = [point.train_size for point in points]
        upright = [point.compute_mean("test/{score}", 100) for point in points]
        rotated = [point.compute_mean("test/{score}_right_angles", 100) for point in points]
        lines += axes.plot(sizes, upright, marker="o", label=escape_mathtext(label))
        axes.plot(sizes, rotated, marker="x", linestyle=":", color=lines[-1].get_color())
    first = curves[0][0]
    axes.set_title(escape_mathtext(f"{first.data.name}: upright, and at right angles (crosses)"))
    axes.set(xscale="log", xlabel="Training images", ylabel=_format_score_title(first))
    sizes = sorted({point.train_size for points in curves for point in points})
    axes.set_xticks(sizes, map(str, sizes), rotation=45)
    axes.minorticks_off()
    figure.legend(handles=lines, loc="outside right upper", fontsize=8)
    return figure

"""The scores of one run, as `fit` and `test` print them."""

from lit_rotinv.io.text import format_markdown_table

CLASS_MEASURES = {"iou": "IoU %", "precision": "Precision %", "recall": "Recall %", "f1": "F1 %"}
MAX_LISTED_CLASSES = 30


def format_scores(label: str, metrics: dict[str, float]) -> str:
    """Return Markdown tables of the `test/` entries of a run's `metrics.json`."""
    scores = {key.removeprefix("test/"): value for key, value in metrics.items()}
    name, title = ("miou", "mIoU") if "miou" in scores else ("accuracy", "Accuracy")
    summary = {
        f"{title} %": (name, 100, 2),
        "Overall accuracy %": ("pixel_accuracy", 100, 2),
        "Kappa": ("kappa", 1, 3),
        "Right angles %": (f"{name}_right_angles", 100, 2),
        "Drop %": ("drop_percent", 1, 2),
        "Changed %": ("changed_percent", 1, 3),
    }
    # The sweep uses a subset, so it is compared only with its own score at 0°.
    sweep = {
        "At 0° %": (f"{name}_any_angle_upright", 100, 2),
        "Any angle %": (f"{name}_any_angle", 100, 2),
        "Changed at 45° %": ("changed_percent_45", 1, 2),
        "By noise %": ("changed_percent_noise", 1, 2),
        "By a shift %": ("changed_percent_shift", 1, 2),
    }

    def format_row(heading: str, cell: str, columns: dict[str, tuple[str, int, int]]) -> str:
        cells = {
            t: f"{factor * scores[k]:z.{digits}f}"
            for t, (k, factor, digits) in columns.items()
            if k in scores
        }
        return format_markdown_table([[heading, *cells], [cell, *cells.values()]])

    tables = [format_row("Model", label, summary)]
    if f"{name}_any_angle_upright" in scores:
        subset = f"{scores['any_angle_size']:.0f} of {scores['size']:.0f}"
        tables.append(format_row("Samples in the angle sweep", subset, sweep))
    classes = [key.removeprefix("f1/") for key in scores if key.startswith("f1/")]
    if name == "miou" and 0 < len(classes) <= MAX_LISTED_CLASSES:
        rows = [
            [c, *(f"{100 * scores[f'{key}/{c}']:.2f}" for key in CLASS_MEASURES)] for c in classes
        ]
        tables.append(format_markdown_table([["Class", *CLASS_MEASURES.values()], *rows]))
    return "\n\n".join(tables)

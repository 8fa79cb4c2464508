"""The papers' claims, each checked against the runs that repeat its experiment."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from scipy import stats

from lit_rotinv.reports.cells import Row
from lit_rotinv.reports.papers import (
    DEFAULT_SIGMA_SET,
    NINS,
    PUBLISHED,
    SIGMA_SETS,
    Entry,
    find_entry,
    has_paper_budget,
)
from lit_rotinv.reports.results import Result

# The attempts at each experiment. The last is the best on validation data, and represents it.
Runs = dict[Entry, list[Result]]
SCORE_KEY = "test/{score}"
# The points of accuracy by which a run may fall short of a published score.
TOLERANCE = 1
SCHMID_TOLERANCE = 2
# Runs are compared with each other only if these are equal, and their data and steps.
MATCHED_SETTINGS = ("model.optimizer", "model.options.width", "model.options.dropout")


@dataclass(frozen=True)
class Evidence:
    """A quantity by seed, and the range in which a claim puts it.

    Attributes:
        values: One value for each seed.
        unit: The text after a value.
        is_conclusive: Whether the runs had the paper's budget, or the claim holds for any budget.
        low: The least value that supports the claim.
        high: The greatest.
    """

    values: list[float]
    unit: str
    is_conclusive: bool
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_percent(cls, result: Result, key: str, low: float, high: float) -> Self:
        """Return a measure of invariance, which a longer training would not establish."""
        return cls(result.get_values(f"test/{key}_percent"), "%", True, low, high)

    @property
    def margin(self) -> float:
        """The distance of the mean from the nearer bound; negative outside the range."""
        mean = statistics.fmean(self.values)
        return min(mean - self.low, self.high - mean)

    @property
    def half_width(self) -> float:
        """Half of Student's 95% interval for the mean over seeds."""
        count = len(self.values)
        if count < 2:
            return math.inf
        return stats.t.ppf(0.975, count - 1) * statistics.stdev(self.values) / count**0.5

    @property
    def is_contradiction(self) -> bool:
        return self.is_conclusive and self.margin < -self.half_width

    def __str__(self) -> str:
        mean = statistics.fmean(self.values)
        spec = "z.1f" if self.unit == "%" else "+z.1f"
        if len(self.values) < 2:
            return f"{mean:{spec}}{self.unit}, one seed"
        interval = f"{mean - self.half_width:{spec}} to {mean + self.half_width:{spec}}"
        return f"{mean:{spec}}{self.unit} ({interval}, {len(self.values)} seeds)"


# A claim, and its evidence from each experiment.
Claim = tuple[str, list[Evidence]]


def tabulate_claims(results: list[Result]) -> list[Row]:
    """Return a verdict on each claim that `results` have runs for, with its weakest evidence."""
    runs: Runs = {}
    for result in sorted(results, key=lambda r: r.compute_mean("val/{score}")):
        if (key := find_entry(result)) is not None:
            runs.setdefault(key, []).append(result)
    rows: list[Row] = []
    for list_claims in (_list_nin_claims, _list_unet_claims, _list_sift_claims):
        for claim, evidence in list_claims(runs):
            if not evidence:
                continue
            weakest = min(evidence, key=lambda item: (not item.is_contradiction, item.margin))
            verdict = "reproduced" if weakest.margin >= 0 else "not tested at the paper's budget"
            verdict = "contradicted" if weakest.is_contradiction else verdict
            rows.append({"Claim": claim, "Verdict": verdict, "Here": str(weakest)})
    return rows


def _compare_with_paper(entry: Entry, result: Result, tolerance: float) -> Evidence:
    values = [score - PUBLISHED[entry][0] for score in result.get_values(SCORE_KEY, 100)]
    return Evidence(values, " points from the paper", has_paper_budget(result), low=-tolerance)


def _select_published(runs: Runs) -> dict[Entry, Result]:
    return {entry: attempts[-1] for entry, attempts in runs.items() if entry in PUBLISHED}


def _get_conditions(result: Result) -> tuple[object, ...]:
    settings = [result.settings.get(key) for key in MATCHED_SETTINGS]
    return result.data.fingerprint, set(result.get_values("train/steps")), settings


def _compare_scores(runs: Runs, entry_pairs: Iterable[tuple[Entry, Entry]]) -> list[Evidence]:
    """Return the evidence that each first entry outscores the second, if every pair has some.

    Of the attempts with the same data and budget, those with the most common seeds are compared.
    """
    evidence = []
    for first, second in entry_pairs:
        candidates = [
            (sorted(seeds), higher, lower)
            for higher, lower in itertools.product(runs.get(first, []), runs.get(second, []))
            if _get_conditions(higher) == _get_conditions(lower)
            and (seeds := higher.runs.keys() & lower.runs.keys())
        ]
        if not candidates:
            return []
        common_seeds, higher, lower = max(candidates[::-1], key=lambda item: len(item[0]))
        key = f"test/{higher.data.score_name}"
        values = [
            100 * (higher.runs[seed].metrics[key] - lower.runs[seed].metrics[key])
            for seed in common_seeds
        ]
        is_conclusive = has_paper_budget(higher) and has_paper_budget(lower)
        evidence.append(Evidence(values, " points", is_conclusive, low=0))
    return evidence


def _list_nin_claims(runs: Runs) -> Iterator[Claim]:
    nins = {
        entry: result
        for entry, result in _select_published(runs).items()
        if entry.model in NINS and entry.sigma_set == DEFAULT_SIGMA_SET
    }
    schmid = {entry: result for entry, result in nins.items() if entry.model == "nin_schmid"}
    others = {entry: result for entry, result in nins.items() if entry not in schmid}
    if others:
        names = ", ".join(sorted({entry.model for entry in others}))
        yield (
            f"Dhar: the accuracy of {names}, less {TOLERANCE} point",
            [_compare_with_paper(*item, TOLERANCE) for item in others.items()],
        )
        yield (
            "Dhar: right angles cost those 65 to 85% of it",
            [Evidence.from_percent(result, "drop", 65, 85) for result in others.values()],
        )
    for entry, result in sorted(schmid.items(), key=lambda item: item[1].train_size):
        yield (
            f"Dhar: the accuracy of nin_schmid on {entry.detail}, less {SCHMID_TOLERANCE} points",
            [_compare_with_paper(entry, result, SCHMID_TOLERANCE)],
        )
    yield (
        "Dhar: right angles cost it nothing",
        [Evidence.from_percent(result, "drop", 0, 0) for result in schmid.values()],
    )
    default = Entry("mnist", "nin_schmid", "1000 images")
    sigma_sets = set(range(len(SIGMA_SETS))) - {DEFAULT_SIGMA_SET}
    yield (
        f"Dhar: σ set {DEFAULT_SIGMA_SET} beats the others",
        _compare_scores(runs, [(default, default._replace(sigma_set=i)) for i in sigma_sets]),
    )
    rotated_pairs = [
        (entry._replace(model=model), entry)
        for entry in runs
        if entry.data.startswith("rotated_mnist") and entry.model == "nin_schmid"
        for model in NINS
        if model != entry.model
    ]
    yield (
        "Dhar: the other NiNs beat nin_schmid on rotated digits",
        _compare_scores(runs, rotated_pairs),
    )


def _list_unet_claims(runs: Runs) -> Iterator[Claim]:
    standard = Entry("deepglobe", "unet", "rotation none")
    augmented = standard._replace(detail="rotation right_angles")
    schmid = standard._replace(model="unet_schmid")
    yield "Dhar: unet beats unet_schmid", _compare_scores(runs, [(standard, schmid)])
    yield "Dhar: rotation augmentation helps unet", _compare_scores(runs, [(augmented, standard)])
    if schmid in runs:
        yield (
            "Dhar: right angles cost unet_schmid under 1% of its mIoU",
            [Evidence.from_percent(runs[schmid][-1], "drop", -math.inf, 1)],
        )
        yield (
            "Dhar: it is invariant, so under 1% of pixels change",
            [Evidence.from_percent(runs[schmid][-1], "changed", -math.inf, 1)],
        )


def _list_sift_claims(runs: Runs) -> Iterator[Claim]:
    published = _select_published(runs)
    for data in ("mnist", "fashion_mnist"):
        sifts = {k: r for k, r in published.items() if k.data == data and "sift_" in k.model}
        pools = [entry for entry in PUBLISHED if entry.data == data and "pool_" in entry.model]
        for entry in sorted(sifts):
            yield (
                f"Kumar: the accuracy of {entry.model} on {data}, less {TOLERANCE} point",
                [_compare_with_paper(entry, sifts[entry], TOLERANCE)],
            )
        yield (
            f"Kumar: SIFT beats every pooling on {data}",
            _compare_scores(runs, itertools.product(sifts, pools)),
        )
    yield (
        "Kumar: sift_cnn is invariant, so right angles cost it under 1%",
        [
            Evidence.from_percent(result, "drop", -math.inf, 1)
            for entry, result in published.items()
            if entry.model == "sift_cnn"
        ],
    )

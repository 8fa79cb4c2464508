"""Splitting files into training, validation and test sets that share no content or ground."""

import logging
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from lit_rotinv.datasets.leaks import Item, LeakGraph
from lit_rotinv.datasets.lineage import SEEN_SPLITS, Lineage
from lit_rotinv.errors import InputError

log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    "train": "train", "training": "train", "trainset": "train",
    "val": "val", "valid": "val", "validation": "val", "valset": "val", "dev": "val",
    "eval": "val", "evaluation": "val",
    "test": "test", "testing": "test", "testset": "test", "holdout": "test",
}  # fmt: skip
# Words that can accompany a split word, as in training_data. train_station is not a split.
FILLER_WORDS = {
    "data", "dataset", "set", "split", "dir", "samples", "scenes", "tiles", "chips", "seg",
    "image", "images", "img", "imgs", "sat",
}  # fmt: skip
# A split word and a filler word without a separator, as in traindata.
COMPOUND_WORD = re.compile(f"({'|'.join(SPLIT_WORDS)})(?:{'|'.join(FILLER_WORDS)})?")
# For each split, the content digest of each file by name.
Split = dict[str, dict[str, str]]
SplitIndices = dict[str, list[int]]


@dataclass(frozen=True)
class SplitOptions:
    """The held-out fractions, the seed, and whether footprints and near copies are compared."""

    val_fraction: float
    test_fraction: float
    seed: int = 0
    check_leaks: bool = True

    def __post_init__(self) -> None:
        for name, fraction in self.fractions.items():
            if fraction <= 0:
                raise InputError(f"{name}_fraction must be > 0, got {fraction}")
        if (total := sum(self.fractions.values())) >= 1:
            raise InputError(f"val_fraction + test_fraction must be < 1, got {total}")

    @property
    def fractions(self) -> dict[str, float]:
        return {"test": self.test_fraction, "val": self.val_fraction}


def _split_words(name: str) -> set[str]:
    words = map(str.lower, re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name))
    return {match[1] if (match := COMPOUND_WORD.fullmatch(word)) else word for word in words}


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `Train`, `2_val` or `testData` denotes, if any."""
    splits = {SPLIT_WORDS.get(word) for word in _split_words(name) - FILLER_WORDS}
    return splits.pop() if len(splits) == 1 else None


def find_directory_splits(directories: Iterable[Sequence[str]]) -> list[str | None]:
    """Return the split that each file's directories denote.

    Raises:
        InputError: Sibling directories have split words in names that are not recognized.
    """
    splits = []
    ambiguous: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for parts in directories:
        splits.append(next(filter(None, map(parse_split_name, parts)), None))
        for depth, name in enumerate(parts):
            for word in sorted(_split_words(name) & SPLIT_WORDS.keys()):
                ambiguous[tuple(parts[:depth])][name] = SPLIT_WORDS[word]
    for siblings in ambiguous.values():
        unrecognized = [name for name in siblings if not parse_split_name(name)]
        # The same prefix and suffix around each split word, as in city_train and city_test.
        if unrecognized and len(set(siblings.values())) > 1:
            raise InputError(
                f"{unrecognized[0]}: the directories {', '.join(siblings)} look like splits, but "
                "their names are ambiguous. Rename them to train, val and test, or to names "
                "without those words"
            )
    return splits


def get_group_key(name: str, group_by: str) -> str:
    """Return a file's group: its name (`file`), its directory (`folder`), or a regex match."""
    if group_by in ("file", "folder"):
        return name if group_by == "file" else PurePath(name).parent.as_posix()
    try:
        match = re.search(group_by, name)
    except re.error as error:
        raise InputError(f"group_by {group_by!r} is not a regular expression: {error}") from error
    if not match:
        raise InputError(f"{name}: does not match group_by {group_by!r}")
    return match.group(1 if match.groups() else 0)


def split_items(items: list[Item], options: SplitOptions, ancestors: Lineage) -> SplitIndices:
    """Return the shuffled indices of each split. Splits without explicit items are drawn by group.

    Items that `ancestors` were trained on are drawn last, and are never held out.
    """
    _check_groups_disjoint(items)
    graph = LeakGraph(items, options.check_leaks)
    seen = {split: graph.find_seen(ancestors, split) for split in SEEN_SPLITS}
    rng = random.Random(options.seed)
    splits = {
        split: [i for i, item in enumerate(items) if (item.explicit_split or "train") == split]
        for split in SPLITS
    }
    drawn = {split: fraction for split, fraction in options.fractions.items() if not splits[split]}
    strata = _group_strata(
        items, graph.merge_groups(splits["train"], min(options.fractions.values()))
    )
    splits["train"] = []
    for groups in strata:
        rng.shuffle(groups)
        groups.sort(key=lambda group: [not used.isdisjoint(group) for used in seen.values()])
        group_count = len(groups)
        if group_count <= len(drawn):
            raise InputError(
                f"{items[groups[0][0]].name}: the files of its kind form {group_count} group(s), "
                "too few for training, validation and test. A group is a directory, or files with "
                "the same content or ground. Add data or set --data.group_by; use the geo preset "
                "for one footprint, or --data.check_leaks false if the georeferencing is a dummy"
            )
        for remaining, (split, fraction) in enumerate(drawn.items(), 1 - len(drawn)):
            count = min(max(1, round(fraction * group_count)), len(groups) - 1 + remaining)
            splits[split] += [index for group in groups[:count] for index in group]
            groups = groups[count:]
        splits["train"] += [index for group in groups for index in group]
    _remove_leaks(graph, splits, drawn.keys(), seen)
    untrained = {item.stratum for item in items} - {items[i].stratum for i in splits["train"]}
    if untrained:
        example = next(item.name for item in items if item.stratum in untrained)
        raise InputError(f"{example}: the split leaves no training file of its class")
    for indices in splits.values():
        rng.shuffle(indices)
    return splits


def _check_groups_disjoint(items: list[Item]) -> None:
    first_items: dict[str, Item] = {}
    for item in items:
        other = first_items.setdefault(item.group, item)
        if (other.explicit_split or "train") != (item.explicit_split or "train"):
            raise InputError(
                f"{item.name} and {other.name} are in one group but in different splits. Move "
                "them to one split, or set --data.group_by file"
            )


def _group_strata(items: list[Item], groups: list[list[int]]) -> list[list[list[int]]]:
    """Return the groups of each class, or one stratum if a user's group has several classes."""
    classes = defaultdict(set)
    for group in groups:
        for index in group:
            classes[items[index].group].add(items[index].stratum)
    is_mixed = any(len(strata) > 1 for strata in classes.values())
    strata = defaultdict(list)
    for group in groups:
        strata[0 if is_mixed else items[group[0]].stratum].append(group)
    return [strata[key] for key in sorted(strata)]


def _remove_leaks(
    graph: LeakGraph, splits: SplitIndices, drawn: Iterable[str], seen: dict[str, set[int]]
) -> None:
    def remove(split: str, excluded: set[int], cause: str) -> None:
        removed = [index for index in splits[split] if index in excluded]
        if removed:
            example = graph.items[removed[0]].name
            if len(removed) == len(splits[split]):
                raise InputError(
                    f"{example}: every {split} image {cause}. Add independent data, or pass "
                    "--data.check_leaks false if the images only resemble each other"
                )
            log.info("Left out %d %s image(s), as each %s: %s", len(removed), split, cause, example)
            splits[split] = [index for index in splits[split] if index not in excluded]

    remove("val", seen["train"], "was used by the run that is fine-tuned")
    remove("test", seen["train"] | seen["val"], "was used by the run that is fine-tuned")
    # A drawn split is a compact area, and all of it might overlap its training neighbors.
    for split in drawn:
        remove("train", graph.find_overlapping(splits[split]), f"overlaps the {split} ground")
    remove("val", graph.find_related(splits["train"]), "shares content or ground with training")
    remove("test", graph.find_related(splits["train"]), "shares content or ground with training")
    related = graph.find_related(splits["val"])
    is_val_smaller = set(splits["test"]) <= related
    if is_val_smaller:
        remove("val", graph.find_related(splits["test"]), "shares content or ground with the test")
    else:
        remove("test", related, "shares content or ground with validation")


def select_unseen_items(
    items: list[Item], stored_split: Split, lineage: Lineage, options: SplitOptions
) -> SplitIndices:
    """Return a run's own test set if it is all present, or else every item that it has not used."""
    graph = LeakGraph(items, options.check_leaks)
    seen = set().union(*(graph.find_seen(lineage, split) for split in SEEN_SPLITS))
    indices = {item.identity.content: index for index, item in enumerate(items)}
    expected = list(stored_split.get("test", {}).values())
    has_test_set = bool(expected) and all(content in indices for content in expected)
    candidates = [indices[c] for c in expected] if has_test_set else list(range(len(items)))
    test = [index for index in candidates if index not in seen]
    if not test:
        raise InputError(
            f"{items[candidates[0]].name}: the run or an ancestor was trained or validated on the "
            "content or ground of every one of these files"
        )
    if not has_test_set:
        log.info(
            "These are not the run's test files: using all %d that it has not seen.", len(test)
        )
        random.Random(options.seed).shuffle(test)
    elif len(test) < len(candidates):
        log.info("Left out %d test image(s) that training has seen.", len(candidates) - len(test))
    return {"train": [], "val": [], "test": test}


def restore_split(items: list[Item], stored_split: Split) -> SplitIndices | None:
    """Return the indices of `stored_split`, or None if the files have changed since."""
    indices = {(item.name, item.identity.content): index for index, item in enumerate(items)}
    entries = {entry for files in stored_split.values() for entry in files.items()}
    if not entries <= indices.keys() or {c for _, c in indices} != {c for _, c in entries}:
        return None
    return {split: [indices[e] for e in files.items()] for split, files in stored_split.items()}

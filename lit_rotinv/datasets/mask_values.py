"""From the values that masks hold to classes. No value is dropped or invented by a guess."""

from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.datasets.classes import (
    MAX_CLASSES,
    ClassTable,
    MaskValue,
    format_color,
    matches_any_value,
    parse_mask_value,
)
from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.masks import THRESHOLD_HINT, MaskSummary
from lit_rotinv.errors import InputError, raise_all

# The values that mark unlabelled pixels next to class indices: Pascal VOC's, and two of PyTorch's.
VOID_VALUES = (255, -1, -100)
MAX_SMALL_INDEX = 63
# If the indices above 0 cover less than this fraction of the area of 255, they may be stray pixels.
MIN_INDEX_FRACTION = 0.01
WHITE = MaskValue(255, (255, 255, 255))


def resolve_classes(
    masks: list[MaskSummary],
    table: ClassTable | None,
    ignore: list[str | int],
    min_class_count: int = 2,
) -> tuple[ClassTable, list[NDArray[np.uint8]]]:
    """Return the classes, and for each mask a 256-entry lookup from value index to class index.

    Args:
        masks: The distinct values of each mask.
        table: The classes. If None, each value or color in the masks is a class.
        ignore: Class names, values or colors that are unlabelled.
        min_class_count: The least number of classes that the masks must hold.

    Raises:
        InputError: A value is not in `table`, or the meaning of 255 is ambiguous.
    """
    masks = _widen_bilevel_masks(masks)
    table = table or _discover_classes(masks, [parse_mask_value(entry) for entry in ignore])
    if not min_class_count <= len(table.names) <= MAX_CLASSES:
        raise InputError(
            f"{masks[0].path}: the masks hold {len(table.names)} distinct label(s) other than "
            f"nodata, and {min_class_count} to {MAX_CLASSES} are needed. List the classes with "
            "--data.classes"
        )
    kept, ignored = table.remove_classes(ignore)
    counts = _count_values(masks, ignored)
    # In masks of only 0 and 255, 255 is the foreground even if the table calls that 1.
    is_binary = counts.keys() <= {0, 255, -100}
    has_binary_table = sorted(table.values or []) == [0, 1]
    if has_binary_table and not is_binary and 255 in counts:
        _check_void_is_unambiguous(masks, counts)
    lookups = []
    problems = []
    for mask in masks:
        lookup = np.full(256, IGNORE_INDEX, np.uint8)
        by_color = table.is_matched_by_color(mask.has_colors)
        for index, (value, count) in enumerate(zip(mask.values, mask.counts, strict=True)):
            if not count or matches_any_value(value, ignored):
                continue
            is_foreground = is_binary and has_binary_table and value.value == 255
            is_foreground = is_foreground and index not in mask.blank_indices
            listed = value._replace(value=1) if is_foreground else value
            class_index = table.find_index(listed, mask.has_colors)
            is_void = value.value in VOID_VALUES and not (is_binary and value.value == 255)
            is_void = is_void and (
                not by_color or (mask.has_palette and _has_small_indices(counts))
            )
            if class_index is not None:
                if table.names[class_index] in kept.names:
                    lookup[index] = kept.names.index(table.names[class_index])
            elif not is_void and index not in mask.blank_indices:
                shown = format_color(value.color) if by_color and value.color else value
                problems.append(
                    f"{mask.path}: {100 * count / sum(mask.counts):.2g}% of its pixels are "
                    f"{shown}, which the class table lacks. Add it, or leave it out with "
                    f"--data.ignore+ '{shown}'"
                )
        lookups.append(lookup)
    raise_all(problems)
    return kept, lookups


def _count_values(masks: list[MaskSummary], ignored: list[MaskValue]) -> Counter[int | None]:
    counts: Counter[int | None] = Counter()
    for mask in masks:
        for value, count in mask.list_labeled():
            if not matches_any_value(value, ignored):
                counts[value.value] += count
    return counts


def _widen_bilevel_masks(masks: list[MaskSummary]) -> list[MaskSummary]:
    """Read the 1 of 1-bit masks as 255, if that is the foreground of the other masks."""
    others = _count_values([mask for mask in masks if not mask.is_bilevel], [])
    if 255 not in others or 1 in others:
        return masks
    return [
        replace(mask, values=[WHITE if value.value == 1 else value for value in mask.values])
        if mask.is_bilevel and not mask.has_palette
        else mask
        for mask in masks
    ]


def _has_small_indices(counts: Counter[int | None]) -> bool:
    """Return whether the values other than void are class indices: small, or consecutive."""
    indices = sorted(value for value in counts if value is not None and value not in VOID_VALUES)
    return (
        len(indices) > 1
        and indices[0] in (0, 1)
        and indices[-1] <= max(MAX_SMALL_INDEX, 1.5 * len(indices))
        and indices[-1] < 254
    )


def _make_ambiguity_error(masks: list[MaskSummary], counts: Counter[int | None]) -> InputError:
    example = next(m for m in masks if any(value.value == 255 for value, _ in m.list_labeled()))
    values = sorted(value for value in counts if value is not None)
    listing = ", ".join(f"{v} ({counts[v]:,} pixels)" for v in values[:3] + values[3:][-3:])
    return InputError(
        f"{example.path}: 255 may be a class or may mean unlabelled, as the masks hold "
        f"{len(values)} values, among them {listing}. List the classes with --data.classes, or "
        f"leave out a value as in --data.ignore+ 255. {THRESHOLD_HINT}, or 1 if some use 0 and 1"
    )


def _check_void_is_unambiguous(masks: list[MaskSummary], counts: Counter[int | None]) -> None:
    """Reject 0/255 masks among 0/1 masks, and 0/255 masks with a few stray small values."""
    value_sets = [{value.value for value, _ in mask.list_labeled()} for mask in masks]
    is_mixed = counts.keys() == {0, 1, 255} and not any({1, 255} <= s for s in value_sets)
    index_count = sum(count for value, count in counts.items() if value not in (0, 255))
    if is_mixed or (0 in counts and index_count < MIN_INDEX_FRACTION * counts[255]):
        raise _make_ambiguity_error(masks, counts)


def _discover_classes(masks: list[MaskSummary], ignored: list[MaskValue]) -> ClassTable:
    labeled = {value for mask in masks for value, _ in mask.list_labeled()}
    labeled = {value for value in labeled if not matches_any_value(value, ignored)}
    counts = _count_values(masks, ignored)
    colors = {value.value: value.color for value in labeled}
    has_palette = any(mask.has_palette for mask in masks)
    # Palettes that differ between files, or stand next to RGB masks, identify classes by color.
    is_consistent = len(colors) == len(labeled) == len({value.color for value in labeled})
    is_consistent = (is_consistent or len(masks) == 1) and not any(mask.is_rgb for mask in masks)
    if None not in counts and (is_consistent or not has_palette):
        values = _select_class_values(masks, counts)
        table = ClassTable.from_values(values)
        if has_palette:
            table = replace(table, colors=[colors[value] or (0, 0, 0) for value in values])
    else:
        if has_palette and _has_small_indices(counts):
            # The palette index 255 is void, but the white of an RGB mask is not.
            others = {v for mask in masks if not mask.has_palette for v, _ in mask.list_labeled()}
            labeled = {value for value in labeled if value.value != 255 or value in others}
        found = sorted({value.color for value in labeled if value.color})
        table = ClassTable(list(map(format_color, found)), found)
    return table


def _select_class_values(masks: list[MaskSummary], counts: Counter[int | None]) -> list[int]:
    values = sorted(value for value in counts if value is not None and value != -100)
    if _has_small_indices(counts):
        if 255 in counts:
            _check_void_is_unambiguous(masks, counts)
        # Beside 0 and 1 only, -1 can be a class, as in a map of loss and gain.
        void = VOID_VALUES if values != [-1, 0, 1] else ()
        return [value for value in values if value not in void]
    if 255 in counts and len(values) > 2 and values[-1] == 255:
        gray_levels = np.linspace(0, 255, len(values))
        if np.abs(values - gray_levels).max() > 2 or len(values) > 32:
            raise _make_ambiguity_error(masks, counts)
    return values


def count_classes(
    masks: list[MaskSummary], lookups: list[NDArray[np.uint8]], num_classes: int
) -> list[int]:
    """Return the number of pixels of each class."""
    totals = np.zeros(256, np.int64)
    for mask, lookup in zip(masks, lookups, strict=True):
        np.add.at(totals, lookup[: len(mask.counts)], mask.counts)
    return totals[:num_classes].tolist()

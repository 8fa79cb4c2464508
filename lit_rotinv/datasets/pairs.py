"""Pairing each image with its mask."""

import logging
import re
from collections import defaultdict
from pathlib import Path, PurePath
from typing import NamedTuple

from lit_rotinv.datasets.splits import SplitOptions, get_group_key, parse_split_name
from lit_rotinv.errors import InputError, raise_all
from lit_rotinv.io.listing import check_links, find_images, get_relative_name, normalize_name

log = logging.getLogger(__name__)
MASK_WORDS = {"mask", "masks", "label", "labels", "gt", "annotation", "annotations"}
IMAGE_WORDS = {"image", "images", "img", "imgs", "sat"}
# The directories of Pascal VOC and mmsegmentation.
DIRECTORY_WORDS = {
    "jpegimages": "images", "segmentationclass": "masks", "img_dir": "images", "ann_dir": "masks",
}  # fmt: skip
# VOC's instance masks, and the visualizations that LabelMe exports.
DERIVED_DIRECTORIES = re.compile(r"segmentation(object\w*|class(visualization|npy))")
# A word, or the letters at its start, as in mask001. In L1GT, the GT is not a word.
WORD = re.compile(r"[^\d\s_.-]+|\d[^\s_.-]*")


class Pair(NamedTuple):
    """An image and its mask.

    Attributes:
        key: The path that they have in common, without words such as "images" and "mask".
        name: The image's path below the data directory.
        image: The image file.
        mask: The mask file.
    """

    key: str
    name: str
    image: Path
    mask: Path


def get_pair_key(name: str, drop_mask_suffix: bool = False) -> tuple[str, bool]:
    """Return the `Pair.key` of a relative path, and whether the file is a mask.

    With `drop_mask_suffix`, words after a mask word are dropped, as in `a-mask-expert1`.
    """
    path = PurePath(normalize_name(name).lower().replace("\\", "/"))
    stem = path.stem if re.fullmatch(r"\.[a-z]\w*", path.suffix) else path.name
    parts = [WORD.findall(DIRECTORY_WORDS.get(part, part)) for part in path.parts[:-1]]
    parts.append(WORD.findall(stem))
    is_mask = any(word in MASK_WORDS for words in parts for word in words)
    if drop_mask_suffix:
        end = next((i for i, word in enumerate(parts[-1]) if i and word in MASK_WORDS), None)
        parts[-1] = parts[-1][:end]
    kept = ["_".join(w for w in words if w not in MASK_WORDS | IMAGE_WORDS) for words in parts]
    return "/".join([*filter(None, kept[:-1]), kept[-1] or "_"]), is_mask


def find_pairs(root: Path, images: str | None = None, masks: str | None = None) -> list[Pair]:
    """Return the pairs below `root`, by their names or by the two glob patterns.

    Raises:
        InputError: A mask has no image, or an image has no mask although its neighbors do.
    """
    if not root.is_dir():
        raise InputError(f"{root}: no such directory")
    if (images is None) != (masks is None):
        raise InputError("--data.images and --data.masks must be given together")
    files = find_images(root)
    check_links(files)
    if images and masks:
        image_keys, mask_keys = _match_patterns(root, files, images, masks)
    else:
        image_keys, mask_keys = _match_names(root, files)
    by_key: list[dict[str, Path]] = [{}, {}]
    problems = []
    for keys, paths in zip((image_keys, mask_keys), by_key, strict=True):
        for path, key in keys.items():
            if paths.setdefault(key, path) != path:
                problems.append(f"{path}: has the same pairing key as {paths[key]}")
    image_paths, mask_paths = by_key
    unlabeled = [path for key, path in image_paths.items() if key not in mask_paths]
    labeled_directories = {path.parent for key, path in image_paths.items() if key in mask_paths}
    # Pascal VOC has masks for only some images, and many data sets have none for their test set.
    problems += [
        f"{path}: has no mask"
        for path in unlabeled
        if path.parent.name != "JPEGImages"
        and (path.parent in labeled_directories or not _is_held_out(path, root))
    ]
    problems += [
        f"{path}: has no image" for key, path in mask_paths.items() if key not in image_paths
    ]
    raise_all(problems)
    if unlabeled:
        log.info("Left out %d image(s) without a mask, such as %s.", len(unlabeled), unlabeled[0])
    pairs = []
    for key, path in image_paths.items():
        name = get_relative_name(path, root)
        if key in mask_paths:
            pairs.append(
                Pair(get_pair_key(name)[0] if images else key, name, path, mask_paths[key])
            )
    return pairs


def _parse_directory_splits(name: str) -> set[str | None]:
    return set(map(parse_split_name, PurePath(name).parts[:-1]))


def _is_held_out(path: Path, root: Path) -> bool:
    return bool(_parse_directory_splits(get_relative_name(path, root)) & {"val", "test"})


def _match_names(root: Path, paths: list[Path]) -> tuple[dict[Path, str], dict[Path, str]]:
    names = {path: get_relative_name(path, root) for path in paths}
    keys: dict[bool, dict[Path, str]] = {False: {}, True: {}}
    for path, name in names.items():
        key, is_mask = get_pair_key(name)
        if not DERIVED_DIRECTORIES.fullmatch(path.parent.name.lower()):
            keys[is_mask][path] = key
    if not keys[True]:
        raise InputError(
            f"{root}: no masks found. Put them in a directory named masks or labels, or give two "
            "patterns, as in --data.images '*_RGB.tif' --data.masks '*_m.tif'"
        )
    known = set(keys[False].values())
    for path, key in keys[True].items():
        if key not in known:
            keys[True][path] = get_pair_key(names[path], drop_mask_suffix=True)[0]
    return keys[False], keys[True]


def _match_patterns(
    root: Path, paths: list[Path], images: str, masks: str
) -> tuple[dict[Path, str], dict[Path, str]]:
    mask_matches = _match_pattern(root, paths, masks)
    image_matches = _match_pattern(root, [p for p in paths if p not in mask_matches], images)
    # Directories above the pattern are part of the key only where the names repeat.
    is_unique = all(
        len({stem for _, stem in matches.values()}) == len(matches)
        for matches in (image_matches, mask_matches)
    )

    def make_keys(matches: dict[Path, tuple[str, str]]) -> dict[Path, str]:
        return {
            path: stem if is_unique else f"{get_pair_key(prefix + '_')[0]}{stem}"
            for path, (prefix, stem) in matches.items()
        }

    return make_keys(image_matches), make_keys(mask_matches)


def _match_pattern(root: Path, paths: list[Path], pattern: str) -> dict[Path, tuple[str, str]]:
    """Return, for each path that ends in `pattern`, its prefix and what the wildcards match."""
    pattern = normalize_name(PurePath(pattern).as_posix())
    if not re.search(r"[*?]", pattern):
        raise InputError(f"the pattern {pattern!r} needs a wildcard, as in '{pattern}/*.tif'")
    wildcards = {"**/": "(.*/)?", "*": "([^/]*)", "?": "([^/])"}
    # A wildcard suffix may differ between an image and its mask.
    body = pattern.removesuffix(".*")
    tokens = re.split(r"(\*\*/|\*|\?)", body)
    expression = "".join(wildcards.get(token, re.escape(token)) for token in tokens)
    expression += r"\.[^/.]*" if body != pattern else ""
    matches = {}
    for path in paths:
        name = path.as_posix() if pattern.startswith("/") else get_relative_name(path, root)
        if match := re.fullmatch(f"(.*/)??{expression}", name):
            prefix, *groups = (group or "" for group in match.groups())
            stem = "|".join(groups).removesuffix(path.suffix if body.endswith("*") else "")
            matches[path] = (prefix, stem)
    if not matches:
        raise InputError(f"{root}: no image matches the pattern {pattern!r}")
    return matches


def read_split_lists(lists: dict[str, Path], pairs: list[Pair]) -> dict[str, str]:
    """Return the split of each `Pair.key` that the lists name, one file name or path to a line."""
    by_key = defaultdict(list)
    for pair in pairs:
        for key in {pair.key, PurePath(pair.key).name}:
            by_key[key].append(pair.key)
    splits: dict[str, str] = {}
    problems = []
    for split, path in lists.items():
        try:
            lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: not readable as UTF-8 text ({error})") from error
        if not any(lines):
            raise InputError(f"{path}: lists no scene")
        for line in filter(None, lines):
            key = get_pair_key(line)[0]
            matches = by_key.get(key) or by_key.get(PurePath(key).name, [])
            if len(matches) > 1:
                # A name that recurs in train/ and test/ means the file in the list's own split.
                matches = [m for m in matches if split in _parse_directory_splits(m)] or matches
            if len(matches) != 1:
                problems.append(f"{path}: {line} matches {len(matches)} scenes")
            elif splits.setdefault(matches[0], split) != split:
                problems.append(f"{path}: {line} is also in the {splits[matches[0]]} list")
    raise_all(problems)
    return splits


def select_groups(
    pairs: list[Pair],
    explicit_splits: list[str | None],
    group_by: str | None,
    options: SplitOptions,
) -> list[str]:
    """Return each pair's group. By default that is its directory, if directories are scenes.

    Raises:
        InputError: There are too few directories to hold out about the requested fraction.
    """
    if group_by is None:
        directories = [PurePath(pair.key).parent for pair in pairs]
        located = list(zip(directories, explicit_splits, strict=True))
        pool = {directory for directory, split in located if split in (None, "train")}
        held_out = {directory for directory, split in located if split in ("val", "test")} - pool
        # A name that recurs in the user's splits, such as Rural, is a kind of scene.
        is_recurring = not {d.name for d in pool}.isdisjoint(d.name for d in held_out)
        group_by = "folder" if len(pool) > 1 and not is_recurring else "file"
        drawn = [f for split, f in options.fractions.items() if split not in explicit_splits]
        if group_by == "folder" and len(pool) == 2 and drawn and min(drawn) < 0.25:
            raise InputError(
                f"{pairs[0].image.parent}: the training scenes lie in 2 directories, and a split "
                "by directory would hold out one of them. Set --data.group_by file if files are "
                "independent scenes, or a regular expression that finds each scene's name"
            )
    return [
        get_group_key(pair.key if group_by == "folder" else pair.name, group_by) for pair in pairs
    ]

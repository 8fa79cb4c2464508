"""The images that `predict` was given, and the names of their results."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lit_rotinv.datasets.image_sources import group_band_files
from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.errors import InputError
from lit_rotinv.io.listing import find_images, is_glob
from lit_rotinv.io.raster import Raster


class Input(NamedTuple):
    """One file or the files of a band stack, and the path of its results without a suffix."""

    paths: Path | list[Path]
    stem: Path


def list_inputs(
    arguments: Sequence[str | Path], output_directory: Path, stack_bands: bool, info: DataInfo
) -> tuple[list[Input], list[str]]:
    """Return the inputs, and a message for each argument that names none.

    The results of a directory or a pattern keep the directory tree below it. With
    `stack_bands`, files are stacked unless the first has as many bands as the run's stack.
    """
    stems: dict[Path, Path] = {}
    failures = []
    resolved_output = output_directory.resolve()
    for argument in (Path(argument).expanduser() for argument in arguments):
        try:
            paths = find_images(argument)
        except InputError as error:
            failures.append(str(error))
            continue
        root = argument if argument.is_dir() else argument.parent
        while is_glob(root):
            root = root.parent
        # Earlier results in a directory below the input are not images to label.
        is_nested = root.resolve() in resolved_output.parents and not argument.is_file()
        for path in paths:
            if not (is_nested and resolved_output in path.resolve().parents):
                stems.setdefault(path, output_directory / path.relative_to(root).with_suffix(""))
    band_count = max(info.stored_bands, default=len(info.mean))
    if not stack_bands or len(stems) < 2 or _count_bands(next(iter(stems))) >= band_count:
        return [Input(path, stem) for path, stem in stems.items()], failures
    inputs = []
    for paths in group_band_files(list(stems)):
        # The common words at the start of the names, as lsat7_2000 of lsat7_2000_10 and _20.
        common = os.path.commonprefix([path.stem for path in paths])  # noqa: RUF071
        prefix = re.sub(r"[\W_]*[^\W_]*$", "", common, count=1)
        name = prefix or paths[0].resolve().parent.name
        inputs.append(Input(paths, stems[paths[0]].with_name(name)))
    return inputs, failures


def _count_bands(path: Path) -> int:
    try:
        return Raster(path).band_count
    except InputError:
        return 0

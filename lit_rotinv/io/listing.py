"""Finding the images in a directory or a glob pattern."""

import glob
import logging
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import rasterio
from rasterio.drivers import raster_driver_extensions

from lit_rotinv.errors import InputError, raise_all
from lit_rotinv.io.drivers import GDAL_OPTIONS, list_pillow_suffixes, open_dataset

log = logging.getLogger(__name__)
# Files that belong to an image or a vector layer, and documents. World files match a pattern.
COMPANION_SUFFIXES = {
    ".aux", ".cpg", ".csv", ".db", ".dbf", ".geojson", ".gpkg", ".hdr", ".ini", ".json", ".md",
    ".msk", ".ovr", ".prj", ".qml", ".rrd", ".shp", ".shx", ".txt", ".wld", ".xml", ".yaml", ".yml",
}  # fmt: skip
WORLD_FILE = re.compile(r"\.(tf|tif|tiff|jg|jpg|jpeg|pg|png|j2|jp2|bp)w")
UNREGISTERED_SUFFIXES = {".cog", ".geotif", ".geotiff", ".gtif", ".gtiff"}
# GDAL registers these suffixes, but such a file is more often something else.
AMBIGUOUS_SUFFIXES = {".asc", ".dat", ".kml", ".kmz", ".map", ".pdf", ".rst", ".xyz"}


def find_images(source: str | Path) -> list[Path]:
    """Return the images that `source` names: a file, a directory tree or a glob pattern.

    A file with an image suffix is always listed, so that reading it fails by name if it is
    corrupt. Any other file is listed if GDAL or Pillow opens it, and is logged if not.

    Raises:
        InputError: There is no image, or a directory is unreadable.
    """
    source = Path(source).expanduser()
    if source.is_file():
        return [source]
    if source.is_dir():
        paths = list(walk_files(source))
    elif is_glob(source):
        matches = map(Path, glob.glob(str(source), recursive=True))  # noqa: PTH207
        paths = [path for path in matches if not path.is_dir()]
    else:
        raise InputError(f"{source}: no such file or directory")
    paths = [path for path in paths if not _is_companion(path)]
    is_image = [_is_image(path) for path in paths]
    others = [str(path) for path, listed in zip(paths, is_image, strict=True) if not listed]
    if others:
        log.warning(
            "Left out %d file(s) that are not images: %s", len(others), ", ".join(others[:5])
        )
    if not any(is_image):
        raise InputError(f"{source}: no image found")
    images = [path for path, listed in zip(paths, is_image, strict=True) if listed]
    return sorted(images, key=lambda path: normalize_name(path.as_posix()))


def check_links(paths: list[Path]) -> None:
    """Raise `InputError` for the symbolic links without a target among `paths`."""
    raise_all([f"{path}: a symbolic link without a target" for path in paths if not path.exists()])


def is_glob(path: Path) -> bool:
    """Return whether `path` is a pattern rather than an existing file or directory."""
    return bool(re.search(r"[*?[]", str(path))) and not path.exists()


def walk_files(root: Path) -> Iterator[Path]:
    """Yield every file below `root` that is not hidden, following each symbolic link once."""

    def raise_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: unreadable directory ({error.strerror})") from error

    visited: dict[str, str] = {}
    for directory, subdirectories, names in os.walk(root, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            log.warning("Left out %s, the same directory as %s.", directory, visited[real_path])
            subdirectories.clear()
            continue
        visited[real_path] = directory
        subdirectories[:] = sorted(n for n in subdirectories if not n.startswith((".", "__MACOSX")))
        yield from (Path(directory, name) for name in sorted(names) if not name.startswith("."))


def _is_companion(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in COMPANION_SUFFIXES or bool(WORLD_FILE.fullmatch(suffix))


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if not path.exists():
        return True  # A dangling link may have been a whole directory of images.
    if suffix not in AMBIGUOUS_SUFFIXES and (
        suffix in UNREGISTERED_SUFFIXES
        or suffix in list_pillow_suffixes()
        or suffix[1:] in raster_driver_extensions()
        or (mimetypes.guess_type(path.name)[0] or "").startswith("image/")
    ):
        return True
    try:
        with rasterio.Env(**GDAL_OPTIONS), open_dataset(path):
            return True
    except InputError:
        return False


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC; macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", name)


def get_relative_name(path: Path, root: Path) -> str:
    """Return the path below `root`, spelled the same on every system."""
    return normalize_name(Path(os.path.relpath(path, root)).as_posix())

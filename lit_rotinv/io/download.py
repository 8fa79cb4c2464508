"""Downloads with checksum verification."""

import logging
from pathlib import Path

from lit_rotinv.errors import InputError

log = logging.getLogger(__name__)


def download_file(url: str, path: Path, md5: str) -> None:
    """Download `url` to `path` atomically.

    Raises:
        InputError: The request fails, or the checksum differs from `md5`.
    """
    import pooch  # Slow to import, and rarely needed.

    log.info("Downloading %s", url)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, f"md5:{md5}", path.name, path.parent)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: missing, and downloading {url} failed ({error}). "
            "Put the file there, or set --data.root to its directory"
        ) from error

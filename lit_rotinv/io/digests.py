"""Short content digests."""

import hashlib
from pathlib import Path

# Hashing a larger file would delay the start of training by more than a few seconds.
MAX_HASHED_BYTES = 1 << 30


def compute_digest(*parts: bytes | memoryview | str) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `parts`."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
        state.update(b"\0")
    return state.hexdigest()[:16]


def compute_file_digest(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def get_file_stamp(path: Path) -> str:
    """Return a string that changes whenever the file is written."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def compute_file_fingerprint(path: Path) -> str:
    """Return the content digest of a file, or its size and modification time if it is over 1 GB."""
    status = path.stat()
    if status.st_size > MAX_HASHED_BYTES:
        return f"{status.st_size}:{status.st_mtime_ns}"
    return compute_file_digest(path)

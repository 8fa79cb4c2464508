"""The idx files of MNIST and its relatives."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from lit_rotinv.errors import InputError

MAX_BYTES = 2**31


def find_idx(root: Path, name: str) -> Path | None:
    """Return the file `name` in `root`, gzipped or not. Some archivers rename it to ".idx"."""
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((root / file for file in spellings if (root / file).is_file()), None)


def read_idx(path: Path, ndim: int) -> Tensor:
    """Return the uint8 array in `path`, which must have `ndim` dimensions."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{ndim + 1}I", file.read(4 * ndim + 4))
            size = math.prod(shape)
            if magic != 0x800 + ndim or not 0 < size <= MAX_BYTES:
                raise InputError(f"{path}: not an idx file of up to 2 GB in {ndim} dimension(s)")
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{path}: corrupt or truncated ({error})") from error
    if len(content) != size:
        raise InputError(f"{path}: corrupt: expected {size:,} bytes of data, got {len(content):,}")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).view(shape)

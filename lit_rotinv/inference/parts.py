"""Results that several processes compute in parts. The last one to finish merges them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock


@dataclass(frozen=True)
class Part:
    """Part `index` of `count` of a result whose inputs have `digest`, in a hidden directory."""

    output_directory: Path
    digest: str
    index: int = 0
    count: int = 1

    @property
    def root(self) -> Path:
        return self.output_directory / f".partial-{self.digest}-{self.count}"

    @contextmanager
    def open(self, merge: Callable[[list[Path]], None]) -> Iterator[Path]:
        """Yield an empty directory for this part. Once all parts exist, call `merge` on them."""
        directories = [self.root / str(index) for index in range(self.count)]
        scratch = self.root / f"{self.index}.incomplete"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            yield scratch
            with FileLock(self.root / "lock"):
                shutil.rmtree(directories[self.index], ignore_errors=True)
                scratch.rename(directories[self.index])
                if all(directory.is_dir() for directory in directories):
                    try:
                        merge(directories)
                    finally:
                        shutil.rmtree(self.root, ignore_errors=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                self.root.rmdir()

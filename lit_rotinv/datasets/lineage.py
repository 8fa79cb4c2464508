"""The data that a run and all its ancestors were trained and validated on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import shapely

from lit_rotinv.io.grid import Geometries

SEEN_SPLITS = ("train", "val")


@dataclass(frozen=True)
class Lineage:
    """Image digests and ground footprints by split.

    `train` and `val` accumulate over ancestors. `test` holds only the run's own test ground.
    Footprints are hexadecimal WKB in longitude and latitude.
    """

    digests: dict[str, list[str]] = field(default_factory=dict)
    footprints: dict[str, list[str]] = field(default_factory=dict)

    def get_digests(self, *splits: str) -> set[str]:
        """Return the digests of all `splits`."""
        return {digest for split in splits for digest in self.digests.get(split, [])}

    def get_footprints(self, *splits: str) -> Geometries:
        """Return the footprints of all `splits`."""
        encoded = [footprint for split in splits for footprint in self.footprints.get(split, [])]
        return shapely.from_wkb(np.array(encoded, object))

    def extend(self, split: str, digests: Iterable[str], footprints: Iterable[Geometries]) -> Self:
        """Return a lineage in which `split` also has these digests and footprints."""
        encoded = shapely.to_wkb(np.array(list(footprints), object), hex=True).tolist()
        return type(self)(
            self.digests | {split: sorted({*self.digests.get(split, []), *digests})},
            self.footprints | {split: sorted({*self.footprints.get(split, []), *encoded})},
        )

    def without_test(self) -> Self:
        """Return the part that a fine-tuned run inherits."""
        parts = (self.digests, self.footprints)
        return type(self)(*({s: part[s] for s in SEEN_SPLITS if s in part} for part in parts))

    def to_json(self) -> str:
        """Return one string, which a checkpoint saves much faster than many small ones."""
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

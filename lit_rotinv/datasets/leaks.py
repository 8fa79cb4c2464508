"""Which files share content or ground, and so must not be in different splits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import shapely

from lit_rotinv.datasets.identity import Identity, find_near_copies
from lit_rotinv.datasets.lineage import Lineage
from lit_rotinv.io.grid import Geometries

# Footprints are shrunk by this many pixels, so that adjacent chips do not intersect.
FOOTPRINT_MARGIN = -0.25


class Item(NamedTuple):
    """A file to assign to a split.

    Attributes:
        name: Its path below the data directory.
        identity: Its content.
        group: The key of the files that it must stay with.
        stratum: Its class, for a stratified draw.
        explicit_split: The split that the user put it in, if any.
        footprint: Its ground, if it is georeferenced.
    """

    name: str
    identity: Identity
    group: str
    stratum: int = 0
    explicit_split: str | None = None
    footprint: shapely.Polygon | None = None


def find_components(count: int, edges: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the connected components of a graph on `range(count)`, each in ascending order."""
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(range(count))
    for first, second in edges:
        components.merge(first, second)
    return sorted(sorted(subset) for subset in components.subsets())


def _remove_duplicates(footprints: Geometries) -> Geometries:
    distinct = dict(zip(shapely.to_wkb(footprints), footprints, strict=True))
    return np.array(list(distinct.values()), object)


class LeakGraph:
    """Copies and overlaps among `items`. Without `check_leaks`, only exact copies count."""

    def __init__(self, items: list[Item], check_leaks: bool = True) -> None:
        self.items = items
        footprints = [item.footprint if check_leaks else None for item in items]
        self.footprints: Geometries = np.array(footprints, object)
        # Equal footprints are indexed once, as their pairwise intersections would be quadratic.
        by_footprint = defaultdict(list)
        for index, encoded in enumerate(shapely.to_wkb(self.footprints)):
            by_footprint[encoded].append(index)
        self.colocated = [indices for encoded, indices in by_footprint.items() if encoded]
        self.tree = shapely.STRtree(self.footprints[[indices[0] for indices in self.colocated]])
        first_indices: dict[str, int] = {}
        edges = [(first_indices.setdefault(x.identity.orbit, i), i) for i, x in enumerate(items)]
        edges += find_near_copies([item.identity for item in items]) if check_leaks else []
        self.copies = [copies for copies in find_components(len(items), edges) if len(copies) > 1]

    def _query(self, footprints: Geometries) -> set[int]:
        matches = set(self.tree.query(_remove_duplicates(footprints), "intersects")[1].tolist())
        return {index for match in matches for index in self.colocated[match]}

    def _add_copies(self, indices: set[int]) -> set[int]:
        return indices.union(*(copies for copies in self.copies if not indices.isdisjoint(copies)))

    def find_overlapping(self, indices: list[int]) -> set[int]:
        """Return the items whose ground overlaps that of any of `indices`."""
        return self._query(self.footprints[indices])

    def find_related(self, indices: list[int]) -> set[int]:
        """Return the items that share content or ground with any of `indices`."""
        return self._add_copies(set(indices)) | self.find_overlapping(indices)

    def find_seen(self, lineage: Lineage, split: str) -> set[int]:
        """Return the items that share content or ground with `split` of `lineage`."""
        digests = lineage.get_digests(split)
        known = [
            i for i, x in enumerate(self.items) if digests & {x.identity.content, x.identity.orbit}
        ]
        return self.find_related(known) | self._query(lineage.get_footprints(split))

    def merge_groups(self, indices: list[int], fraction: float) -> list[list[int]]:
        """Return the groups of `indices`, sorted by key.

        If each file is its own group, copies are merged, and so are overlapping chips, into
        compact areas of about `fraction` of the files.
        """
        groups = defaultdict(list)
        for index in indices:
            groups[self.items[index].group].append(index)
        if len(groups) < len(indices):
            return [group for _, group in sorted(groups.items())]
        pool = set(indices)
        components = find_components(len(self.items), self._list_overlaps(pool))
        max_count = 1.5 * fraction * len(indices)
        parts = [part for component in components for part in self._bisect(component, max_count)]
        parts += [[index for index in copies if index in pool] for copies in self.copies]
        edges = ((part[0], index) for part in parts for index in part[1:])
        merged = [group for group in find_components(len(self.items), edges) if group[0] in pool]
        return sorted(merged, key=lambda group: self.items[group[0]].group)

    def _list_overlaps(self, pool: set[int]) -> Iterator[tuple[int, int]]:
        members = [[index for index in indices if index in pool] for indices in self.colocated]
        yield from ((indices[0], index) for indices in members for index in indices[1:])
        for first, second in self.tree.query(self.tree.geometries, "intersects").T.tolist():
            if members[first] and members[second]:
                yield members[first][0], members[second][0]

    def _bisect(self, indices: list[int], max_count: float) -> Iterator[list[int]]:
        if len(indices) > max(max_count, 1):
            bounds = shapely.bounds(self.footprints[indices])
            centers = (bounds[:, :2] + bounds[:, 2:]) / 2
            # The extent in chips. Parts that are less than a chip apart would overlap entirely.
            extent = np.ptp(centers, 0) / np.median(bounds[:, 2:] - bounds[:, :2], 0)
            coordinates = centers[:, extent.argmax()]
            is_first = coordinates < max(np.median(coordinates), np.unique(coordinates)[:2][-1])
            if extent.max() > 1:
                for selected in (is_first, ~is_first):
                    yield from self._bisect(np.array(indices)[selected].tolist(), max_count)
                return
        yield indices

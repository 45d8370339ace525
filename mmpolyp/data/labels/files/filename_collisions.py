"""Resolving filename collisions, in a time per lookup that is independent of their number."""

from collections import defaultdict
from collections.abc import Callable, Hashable

KeyFunction = Callable[[str, int], Hashable]  # of a path and a directory depth


class CandidatePaths:
    """Paths with the same stem. They are indexed lazily by each key function that is used."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self._indexes: dict[tuple[KeyFunction, int], dict[Hashable, CandidatePaths]] = {}

    @property
    def unique_path(self) -> str | None:
        """The only candidate, or None if there are none or several."""
        return self.paths[0] if len(self.paths) == 1 else None

    def select_matching(
        self, path: str, get_key: KeyFunction, depth: int = 0
    ) -> 'CandidatePaths | None':
        """Return the candidates whose key at ``depth`` equals that of ``path``, or None."""
        if (get_key, depth) not in self._indexes:
            groups = defaultdict(list)
            for candidate in self.paths:
                groups[get_key(candidate, depth)].append(candidate)
            index = {key: CandidatePaths(paths) for key, paths in groups.items()}
            self._indexes[get_key, depth] = index
        return self._indexes[get_key, depth].get(get_key(path, depth))

    def select_longest_match(self, path: str, get_key: KeyFunction) -> 'CandidatePaths':
        """Return the candidates whose keys equal those of ``path`` up to the greatest depth."""
        best = self
        for depth in range(path.count('/')):
            if len(best.paths) == 1 or not (matching := best.select_matching(path, get_key, depth)):
                break
            best = matching
        return best

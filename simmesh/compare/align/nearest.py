"""Find each row of one matrix among the rows of another, to within rounding."""

import numpy as np

from simmesh.compare.align.landmarks import as_numbers
from simmesh.compare.measure import probes
from simmesh.formats.stored import Array

FEATURES = 32  # columns by which rows are told apart
_BATCH = 1 << 22  # distances computed at a time
_TRIAL = 256  # rows that are tried before the others are given up


class Rows:
    """The rows of `among`, ready to be searched. `limit` is the relative error to allow."""

    def __init__(self, among: Array, limit: float) -> None:
        self._limit, self._width = limit, among.shape[1]
        self._values = self._features(among)
        self._norms = np.vecdot(self._values, self._values)
        self._floor = float(np.sort(self._norms)[len(among) // 2]) if len(among) else 0.0
        keys = self._key(self._values)
        self._order = keys.argsort(kind="stable")
        self._keys = keys[self._order]
        # Rows of one kind are the same to within rounding, as a token's embedding is at two places.
        alike = self._close(self._values[self._order[1:]], self._order[:-1], limit / 8)
        self.kinds = np.empty(len(among), np.int64)
        self.kinds[self._order] = np.concatenate([[0], np.cumsum(~alike)])[: len(among)]
        self.repeated: Array = np.bincount(self.kinds)[self.kinds] > 1

    def _features(self, rows: Array) -> Array:
        """Of long rows, a few columns will do."""
        if self._width <= 8 * FEATURES:
            return as_numbers(rows).astype(np.float64)
        return as_numbers(rows[:, np.sort(probes(self._width, FEATURES))]).astype(np.float64)

    @staticmethod
    def _key(values: Array) -> Array:
        keys: Array = np.vecdot(values, np.cos(np.arange(values.shape[1]) ** 2))
        return keys

    def _gaps(self, values: Array, at: Array) -> Array:
        difference = values - self._values[at]
        gaps: Array = np.vecdot(difference, difference)
        return gaps

    def _close(self, values: Array, at: Array, limit: float) -> Array:
        close: Array = self._gaps(values, at) <= limit**2 * np.maximum(self._norms[at], self._floor)
        return close

    def find(self, rows: Array) -> Array:
        """For each row, the index of its equal, or -1."""
        values = self._features(rows)
        if not len(self._keys):
            return np.full(len(rows), -1)
        # With little rounding, an equal row is next to it in the order of the keys.
        after = np.searchsorted(self._keys, self._key(values))
        left, right = (self._order[(after + side).clip(0, len(self._keys) - 1)] for side in (-1, 0))
        found = np.where(self._gaps(values, left) < self._gaps(values, right), left, right)
        found[~self._close(values, found, min(self._limit, max(self._limit / 64, 1e-4)))] = -1
        pending = np.flatnonzero(found < 0)
        if (
            pending.size > _TRIAL
            and self._search(values[pending[probes(pending.size, _TRIAL)]]).max() < 0
        ):
            return self._in_step(found)
        found[pending] = self._search(values[pending])
        return self._in_step(found)

    def _search(self, values: Array) -> Array:
        found, step = np.empty(len(values), np.int64), max(1, _BATCH // len(self._values))
        for start in range(0, len(values), step):
            products = values[start : start + step] @ self._values.T
            found[start : start + step] = (self._norms - 2 * products).argmin(axis=1)
        return np.where(self._close(values, found, self._limit), found, -1)

    def _in_step(self, found: Array) -> Array:
        """Of several equal rows, take the one that carries on from a neighbour that is certain."""
        unsure = (found >= 0) & self.repeated[found]
        doubtful = np.flatnonzero(unsure).tolist()
        for direction in (1, -1):
            for at in doubtful[::direction]:
                before = at - direction
                if (
                    unsure[at]
                    and 0 <= before < len(found)
                    and found[before] >= 0
                    and not unsure[before]
                ):
                    guess = found[before] + direction
                    if 0 <= guess < len(self.kinds) and self.kinds[guess] == self.kinds[found[at]]:
                        found[at], unsure[at] = guess, False
        return found

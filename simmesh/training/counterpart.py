"""Finding, by value, what an operand of the reference was in the parallel run.

That run may have cut the operand into micro-batches or into ranks' blocks, turned it sequence
first, or given an expert its rows in another order. So each piece is laid where it fits best: as
one block if it can be, or else row by row. Whether the result is within rounding is judged later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

# The operands of one call that broadcast to the first, which is the largest.
Operands = Sequence[np.ndarray]

# Distances are mean relative errors, roughly. They choose among candidates, and excuse nothing.
_UNRELATED, _SAME = 0.5, 1e-4
_PROBES = 32  # elements by which a block's place is found
_CHUNK = 256  # rows whose neighbours are sought at once


def counterpart(
    own: Operands, likely: Operands | None, pieces: Sequence[Operands]
) -> list[np.ndarray] | None:
    """`own`, with every element that is found replaced by the parallel run's. None if none is.

    `likely` is the call that the parallel run made at the same turn, and `pieces` are all that
    may hold a part.
    """
    if likely and len(likely) == len(own) and all(map(np.array_equal, own, likely)):
        return list(own)
    with np.errstate(all="ignore"):
        search = _Search(own)
        if likely and likely[0].shape == own[0].shape:
            search.lay_as_block(likely)
        for piece in pieces if search.open_rows().size else ():
            for view in _views(piece, search.width):
                search.lay_as_block(view)
        for piece in pieces:
            search.lay_by_rows(piece)
    return search.result()


def _views(piece: Operands, width: int) -> Iterator[Operands]:
    whole = np.broadcast_arrays(*piece)
    yield whole
    if piece[0].ndim > 1:
        yield [operand.swapaxes(0, 1) for operand in whole]
        if piece[0].shape[-1] != width and piece[0].size % width == 0:
            yield [operand.reshape(-1, width) for operand in whole]


def _table(operands: Operands) -> np.ndarray:
    """[rows, last axis, operand]. A vector has a row for each element."""
    stacked = np.stack(np.broadcast_arrays(*(x.astype(np.float64) for x in operands)), -1)
    return stacked.reshape(-1, operands[0].shape[-1] if operands[0].ndim > 1 else 1, len(operands))


class _Search:
    """Each element keeps the nearest candidate that it has been offered."""

    def __init__(self, own: Operands) -> None:
        self._own, self._found = own, _table(own)
        sizes = np.abs(self._found[np.isfinite(self._found) & (self._found != 0)])
        self._unit = float(np.quantile(sizes, 0.1)) if sizes.size else 1.0
        self._keys = self._keyed(self._found)
        self.width = self._keys.shape[1]
        self._distance = np.full(self._keys.shape[:2], _UNRELATED)
        # A partner is much nearer than another row is.
        apart = np.abs(self._keys - np.roll(self._keys, 1, 0))[..., 0].mean()
        self._near = min(max(apart / 4, _SAME), _UNRELATED / 2)

    def _keyed(self, table: np.ndarray) -> np.ndarray:
        """Large values by their logarithm, so that a mask of -1e9 does not drown the rest."""
        return np.asarray(np.arcsinh(np.nan_to_num(table / self._unit).clip(-1e30, 1e30)))

    def open_rows(self) -> np.ndarray:
        return np.flatnonzero((self._distance > self._near).any(1))

    def lay_as_block(self, piece: Operands) -> None:
        table = _table(piece)[..., : len(self._own)]
        if table.shape[0] > len(self._keys) or table.shape[1] > self.width:
            return
        keys = self._keyed(table)
        top, left = _best_offset(self._keys[..., 0], keys[..., 0])
        rows = top + np.arange(len(keys))
        distance = self._distances(rows, left, keys)
        # A block that fits as a whole is not to lose a short row to a chance likeness.
        fits = distance.max() <= self._near
        self._offer(
            rows, left, table, np.full_like(distance, distance.mean()) if fits else distance
        )

    def lay_by_rows(self, piece: Operands) -> None:
        wanted = self.open_rows()
        if not wanted.size or (table := _table(piece)[..., : len(self._own)]).shape[1] > self.width:
            return
        keys = self._keyed(table)
        richest = keys[np.abs(keys[..., 0]).sum(1).argmax(), :, 0]
        _, left = _best_offset(self._keys[..., 0], richest[None])
        theirs = keys[..., 0]
        lengths = (theirs**2).sum(1)
        for rows in np.array_split(wanted, -(-len(wanted) // _CHUNK)):
            mine = self._keys[rows, left : left + keys.shape[1], 0]
            nearest = (lengths - 2 * mine @ theirs.T).argmin(1)
            # Of many rows one is near by chance, so it must be twice as near as a block's.
            self._offer(rows, left, table[nearest], 2 * self._distances(rows, left, keys[nearest]))

    def _distances(self, rows: np.ndarray, left: int, keys: np.ndarray) -> np.ndarray:
        _, width, count = keys.shape
        return np.asarray(
            np.abs(self._keys[rows, left : left + width, :count] - keys).mean(1).sum(1)
        )

    def _offer(self, rows: np.ndarray, left: int, table: np.ndarray, distance: np.ndarray) -> None:
        columns = slice(left, left + table.shape[1])
        nearer = distance < self._distance[rows, columns].max(1)
        self._distance[rows[nearer], columns] = distance[nearer, None]
        self._found[rows[nearer], columns, : table.shape[2]] = table[nearer]

    def result(self) -> list[np.ndarray] | None:
        if (self._distance == _UNRELATED).all():
            return None
        whole = self._found.reshape(*self._own[0].shape, -1)
        return [_unbroadcast(whole[..., n], x) for n, x in enumerate(self._own)]


def _unbroadcast(whole: np.ndarray, like: np.ndarray) -> np.ndarray:
    shape = (1,) * (whole.ndim - like.ndim) + like.shape
    return np.array(whole[tuple(slice(n) for n in shape)], like.dtype).reshape(like.shape)


def _best_offset(table: np.ndarray, block: np.ndarray) -> tuple[int, int]:
    """Where a block fits best in a table, by its largest elements and some of the others."""
    rows, columns = np.subtract(table.shape, block.shape) + 1
    if rows == columns == 1:
        return 0, 0
    by_size = np.argsort(-np.abs(block), None, kind="stable")
    probes = np.union1d(by_size[: _PROBES // 2], by_size[:: -(-2 * block.size // _PROBES)])
    cost = np.zeros((rows, columns))
    for row, column in zip(*np.unravel_index(probes, block.shape), strict=True):
        cost += np.abs(table[row : row + rows, column : column + columns] - block[row, column])
    top, left = np.unravel_index(cost.argmin(), cost.shape)
    return int(top), int(left)

"""Prioritised sampling (Schaul et al., 2016), in its proportional form."""

import numpy as np

_FANOUT = 32  # A wide tree has few levels, and each level costs a few calls into NumPy.
_FLOOR = 1e-6  # No transition's chance falls to nothing.


class Priorities:
    """A tree of sums over `(error + floor) ** alpha`. Both directions take whole batches."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.largest = 1.0
        """Of all leaves so far. New transitions get it, so that each is likely to be seen once."""
        self._alpha = alpha
        self._levels: list[np.ndarray] = []
        """From the leaves up, each as `[parents, _FANOUT]`."""
        while not self._levels or capacity > 1:
            capacity = -(-capacity // _FANOUT)
            self._levels.append(np.zeros((capacity, _FANOUT)))

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0].reshape(-1)

    def admit(self, rows: np.ndarray) -> None:
        self._set(rows, self.largest)

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        # An error that is not finite is reported at the block's end, and must not spoil the sums.
        values = (np.nan_to_num(errors.astype(np.float64), posinf=0) + _FLOOR) ** self._alpha
        self.largest = max(self.largest, float(values.max()))
        self._set(rows, values)

    def sample(self, size: int, source: np.random.Generator) -> np.ndarray:
        """One row from each of `size` equal stretches of the total."""
        shares = (np.arange(size) + source.random(size)) / size
        nodes, batch = np.zeros(size, np.int64), np.arange(size)
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(1)
            # As a share of this node's own sum, rounding cannot lead past its last child in use.
            points = np.minimum(shares, 1 - 1e-15) * ends[:, -1]
            chosen = (ends <= points[:, None]).sum(1)
            widths = children[batch, chosen]
            shares = np.maximum(1 - (ends[batch, chosen] - points) / widths, 0)
            nodes = nodes * _FANOUT + chosen
        return nodes

    def weights(self, rows: np.ndarray, beta: float) -> np.ndarray:
        """Importance weights, which undo the bias by the share `beta`. The batch's largest is 1."""
        chances = self.leaves[rows]
        return (chances.min() / chances) ** beta

    def rebuild(self) -> None:
        """After `leaves` has been written directly."""
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            parents.reshape(-1)[: len(children)] = children.sum(1)

    def _set(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        """Sums are made afresh, not adjusted, so they never drift."""
        self.leaves[rows] = values
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            rows = rows // _FANOUT
            parents.reshape(-1)[rows] = children[rows].sum(1)

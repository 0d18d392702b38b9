"""A few batches from all over a fit's first epoch, kept as the step receives them.

Reading the user's data a second time would use up a generator, or shift a dataset's shuffling.
"""

import math
from typing import Any

from keras_vanish import _data

_MAX_ROWS, _MAX_VALUES, _MAX_BATCHES = 4096, 2**22, 128


class Batches:
    """Keeps every call's batch at first, and every second one each time that it is full."""

    def __init__(self) -> None:
        self.kept: list = []
        self._calls, self._stride, self._capacity = 0, 1, _MAX_BATCHES

    def is_due(self) -> bool:
        """Count one call of the step, and say whether its batch is wanted."""
        self._calls += 1
        return (self._calls - 1) % self._stride == 0

    def keep(self, batch: Any) -> None:
        if not self.kept:
            shapes = [[side or 1 for side in getattr(a, "shape", ())] for a in _data.leaves(batch)]
            rows, values = max(shape[:1] or [1] for shape in shapes)[0], sum(map(math.prod, shapes))
            self._capacity = max(min(_MAX_BATCHES, _MAX_ROWS // rows, _MAX_VALUES // values), 1)
        self.kept.append(batch)
        if len(self.kept) > self._capacity:
            self.kept, self._stride = self.kept[::2], 2 * self._stride

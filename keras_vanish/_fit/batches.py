"""Some of a fit's batches, kept as the step receives them.

Reading the user's data a second time would use up a generator, or shift a dataset's shuffling.
A "call" is what one call of the step function took: one batch, or `steps_per_execution` of them.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import keras

from keras_vanish import _backend, _data

_MAX_ROWS = 4096
_MAX_VALUES = 2**22
_MAX_BATCHES = 128
# The guard trains on these, so it has room for more.
_MAX_RECENT_VALUES = 2**24
# Keeping a call of several steps takes it out of TensorFlow's own loop, so few are kept.
_GROUPED_STRIDE = 8
_MAX_PINNED = 4


def count_values(batch: Any) -> int:
    return sum(map(math.prod, _shapes(batch))) or 1


def count_rows(batch: Any) -> int:
    return max((shape[0] for shape in _shapes(batch) if shape), default=1)


def _shapes(batch: Any) -> list[list[int]]:
    return [[side or 1 for side in getattr(a, "shape", ())] for a in _data.leaves(batch)]


class Batches:
    """From all over an epoch: every call's batch at first, and every second once it is full."""

    def __init__(self) -> None:
        self._kept: list[tuple[int | None, Any]] = []
        self._calls, self._stride, self._capacity = 0, 1, _MAX_BATCHES

    @property
    def kept(self) -> list:
        return [batch for _, batch in self._kept]

    @property
    def batch_size(self) -> int:
        return max(map(count_rows, self.kept), default=1)

    def discard(self, steps: set[int]) -> None:
        self._kept = [pair for pair in self._kept if pair[0] not in steps]

    def is_due(self) -> bool:
        """Count one call of the step, and say whether its batch is wanted."""
        self._calls += 1
        return (self._calls - 1) % self._stride == 0

    def keep(self, step: int | None, batch: Any) -> None:
        if not self._kept:
            fitting = min(_MAX_ROWS // count_rows(batch), _MAX_VALUES // count_values(batch))
            self._capacity = max(min(_MAX_BATCHES, fitting), 1)
        self._kept.append((step, batch))
        if len(self._kept) > self._capacity:
            self._kept, self._stride = self._kept[::2], 2 * self._stride


class Call(NamedTuple):
    """What one call of the step function took, and the number of its first step."""

    step: int
    data: list


class RecentCalls:
    """The latest calls, whole, so that they can be made again."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self.batch_size = model, 1
        self._calls: deque[Call] = deque()
        self._pinned: deque[tuple[int, Any]] = deque(maxlen=_MAX_PINNED)
        self._count = 0

    def is_due(self, is_last: bool) -> bool:
        """Count one call of the step, and say whether it is wanted. The fit's last one is."""
        self._count += 1
        return self._model.steps_per_execution == 1 or is_last or self._count % _GROUPED_STRIDE == 1

    def keep(self, step: int, data: list) -> None:
        if not self._calls:
            batches = _backend.batches_in(self._model, data)
            self.batch_size = count_rows(batches[0])
            fitting = min(_MAX_BATCHES // len(batches), _MAX_RECENT_VALUES // count_values(batches))
            self._calls = deque(maxlen=max(fitting, 1))
        self._calls.append(Call(step, data))

    def after(self, step: int) -> list[Call]:
        return [call for call in self._calls if call.step > step]

    def batches(self, calls: list[Call]) -> dict[int, Any]:
        """Return the batches of these calls, by the number of their step."""
        return {
            call.step + index: batch
            for call in calls
            for index, batch in enumerate(_backend.batches_in(self._model, call.data))
        }

    def call_at(self, step: int) -> Call | None:
        size = self._model.steps_per_execution
        return next((call for call in self._calls if 0 <= step - call.step < size), None)

    def batch_at(self, step: int) -> Any:
        """Return the batch of one step, or None if it was not kept."""
        call = self.call_at(step)
        return {**self.batches([call] if call else []), **dict(self._pinned)}.get(step)

    def pin(self, step: int) -> None:
        """Keep a batch for longer."""
        self._pinned.append((step, self.batch_at(step)))

    def pinned(self) -> list:
        return [batch for _, batch in self._pinned if batch is not None]

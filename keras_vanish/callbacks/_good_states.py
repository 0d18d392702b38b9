"""The states to which a guarded run can go back."""

from typing import NamedTuple

import numpy as np

from keras_vanish._fit.snapshot import Snapshot

# States are a sixteenth of the run so far apart, within these bounds. That limits both the time
# spent on copying and the work that a rollback loses.
_NEAREST, _FARTHEST, _SHARE = 16, 1000, 16
# Units may die slowly from the first step on, so for this long the start is kept as a third.
_START_KEPT_FOR = 512


class State(NamedTuple):
    """A run just before `step`, with the sizes that were usual until then."""

    step: int
    snapshot: Snapshot
    usual: np.ndarray


class GoodStates:
    """The last two states in which the run was at its best, and perhaps an older one.

    Attributes:
        held: The step of a state that is not to be dropped, if any.
    """

    def __init__(self) -> None:
        self.held: int | None = None
        self._kept: list[State] = []
        self._first_step = 0

    def is_due(self, step: int) -> bool:
        return step - self._kept[-1].step >= min(max(step // _SHARE, _NEAREST), _FARTHEST)

    def add(self, variables: list, step: int, usual: np.ndarray) -> None:
        self._first_step = self._first_step if self._kept else step
        start = self._first_step if step - self._first_step < _START_KEPT_FOR else None
        oldest = start if self.held is None else self.held
        # One is dropped before the new one takes memory.
        self._kept = [s for s in self._kept[:-1] if s.step == oldest] + self._kept[-1:]
        self._kept.append(State(step, Snapshot.of(variables), usual))

    def complete(self, late: Snapshot) -> None:
        """Add the first values of variables that were made, or first changed, after a state."""
        if late.weights:
            self._kept = [s._replace(snapshot=s.snapshot.completed(late)) for s in self._kept]

    def before(self, step: int) -> State:
        """Return the latest that precedes `step`, or else the oldest."""
        return next((state for state in self._kept[::-1] if state.step <= step), self._kept[0])

    def drop_after(self, step: int) -> None:
        self._kept, self.held = [state for state in self._kept if state.step <= step], None

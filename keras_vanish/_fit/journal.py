"""Run steps that cannot be undone, and make them again if one fails.

In TensorFlow's uncompiled graphs, being ready to undo a step costs up to 40% of it. On a CPU the
host waits for each step anyway, so it can look at the verdict before any callback does. After the
first bad step, the rest of the fit uses the step that can be undone.
"""

from collections.abc import Callable
from typing import Any

import keras

from keras_vanish import _backend
from keras_vanish._fit import batches

# The entry of a step's logs that says whether it may stand.
VERDICT = "keras_vanish_is_good"
# Past this many values in the batches, a step is heavy enough to make undoing cheap beside it.
_MAX_VALUES = 2**24


class Journal:
    """A copy of the run's variables at some step, and the batches since.

    Args:
        variables: Returns every variable and cell that a step changes.

    Attributes:
        is_open: Whether steps go through the journal.
    """

    def __init__(self, model: keras.Model, variables: Callable[[], list]) -> None:
        self.is_open = False
        self._model, self._variables = model, variables
        self._savepoint: Any = None
        self._calls: list[list] = []
        self._values = 0

    def clear(self) -> None:
        """Start anew with the next step, because the variables may be changed from outside."""
        self._calls, self._values = [], 0

    def note_traced(self) -> None:
        """Call it at the end of a trace: the first one makes variables, such as the metrics'."""
        if not self._calls:
            with _backend.outside_graphs():
                self._savepoint = _backend.Savepoint(self._variables())
                self._savepoint.save()

    def run(self, quick: Callable, undoable: Callable[[], Callable], arguments: tuple) -> Any:
        """Make one step with `quick`. If that fails, make all again with `undoable()`."""
        if self._savepoint and not self._calls:
            self._savepoint.save()
        arguments, call = _backend.tapped(self._model, arguments)
        logs = quick(*arguments)
        if not self._calls:
            self._values = batches.count_values(call)
        self._calls.append(call)
        if not logs.pop(VERDICT).numpy():
            self._savepoint.restore()
            logs = _backend.replay(self._model, undoable(), self._calls)
            self.close()
        elif self._values * len(self._calls) > _MAX_VALUES:
            self.close()
        return logs

    def close(self) -> None:
        self.is_open = False
        self.clear()
        if self._savepoint:
            self._savepoint.drop()

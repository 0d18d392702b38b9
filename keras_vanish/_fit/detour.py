"""Run callback code inside the compiled training step, and leave no trace in the model.

The model keeps its own `train_function`. Before each batch a `Detour` is swapped in, whose first
act is to swap the original back. It then runs a twin of that function, in which `train_step` is
wrapped by the hooks. So nothing needs undoing after an exception.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from keras_vanish import _backend, _optimizers
from keras_vanish._fit.journal import Journal


class StepHook:
    """Takes part in the step of one compiled model. It is traced once, so state lives in cells."""

    def __init__(self, model: keras.Model) -> None:
        model.make_train_function()
        if isinstance(model.train_function, Detour):
            # Ctrl-C struck in the instant between the swap and the step of an earlier fit.
            vars(model)["train_function"] = model.train_function.original
        self.model, self.optimizers = model, _optimizers.held_by(model)
        self._traced_for = _trace_key(model)
        # The first hook of a step holds its twins, by the hooks that each was made for.
        self.twins: dict[tuple, Callable] = {}

    def serves(self, model: keras.Model) -> bool:
        """Say whether a new fit can use this hook, and so needs no new trace."""
        return self._traced_for == _trace_key(model)

    def cells(self) -> list[_backend.Cell]:
        """Return the arrays that the hook uses, making them on first call."""
        raise NotImplementedError

    def run(self, step: Callable, *arguments: Any) -> Any:
        """Call `step(*arguments)`, and return what it returns. Each replica has its own thread."""
        raise NotImplementedError

    @contextmanager
    def observing(self, around: Callable) -> Iterator[None]:
        """Run each optimizer update inside `with around(update)`."""
        with ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(_backend.observed_updates(optimizer, around))
            yield


def _trace_key(model: keras.Model) -> list:
    return [model.train_function, *map(id, model.trainable_variables)]


class Detour:
    """Stands in for `train_function` for one call."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.original = model, model.train_function
        self.history = vars(model).get("history")
        self.hooks: list[StepHook] = []
        # Each is handed the data of the call.
        self.taps: list[Callable[[list], None]] = []
        self.journal: tuple[Journal, StepHook] | None = None

    @classmethod
    def into(cls, model: keras.Model) -> "Detour":
        """Return the detour that the next step will take."""
        if not isinstance(model.train_function, cls):
            vars(model)["train_function"] = cls(model)
        return model.train_function

    def __call__(self, *arguments: Any) -> Any:
        vars(self.model)["train_function"] = self.original
        # Each `fit` makes a new History, so another one means that ours was interrupted.
        if vars(self.model).get("history") is not self.history:
            return self.original(*arguments)
        if not self.taps:
            return self._step(arguments)
        arguments, data = _backend.tapped(self.model, arguments)
        result = self._step(arguments)
        for tap in self.taps:
            tap(data)
        return result

    def _step(self, arguments: tuple) -> Any:
        if self.journal:
            journal, quick = self.journal
            return journal.run(twin([quick]), partial(twin, self.hooks), arguments)
        return (twin(self.hooks) if self.hooks else self.original)(*arguments)


def twin(hooks: list[StepHook]) -> Callable:
    """Return the `train_function` with these hooks inside its step, the first one innermost."""
    first, others = hooks[0], tuple(hooks[1:])
    if others not in first.twins:
        first.twins = {others: _make_twin(first.model, hooks)}
    return first.twins[others]


def _hooked(hook: StepHook, step: Callable) -> Callable:
    def train_step(*arguments: Any) -> Any:
        return hook.run(step, *arguments)

    return train_step


def _make_twin(model: keras.Model, hooks: list[StepHook]) -> Callable:
    step = model.train_step
    for hook in hooks:
        step = _hooked(hook, step)

    def cells() -> list[_backend.Cell]:
        return [cell for hook in hooks for cell in hook.cells()]

    return _backend.make_train_function(model, step, cells)

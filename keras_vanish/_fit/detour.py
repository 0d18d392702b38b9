"""Run callback code inside the compiled training step, and leave no trace in the model.

The model keeps its own `train_function`. Before each batch a `Detour` is swapped in, whose first
act is to swap the original back. It then runs a twin of that function, in which each optimizer
update is wrapped by the hooks. So nothing needs undoing after an exception.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras

from keras_vanish import _backend
from keras_vanish._fit.batches import Batches


class StepHook:
    """Takes part in the step of one compiled model. It is traced once, so state lives in cells."""

    def __init__(self, model: keras.Model) -> None:
        model.make_train_function()
        if isinstance(model.train_function, Detour):
            # Ctrl-C struck in the instant between the swap and the step of an earlier fit.
            vars(model)["train_function"] = model.train_function.original
        self.model = model
        self._traced_for = _trace_key(model)
        # The first hook of a step holds the twin, and the hooks that it was made for.
        self.twin: tuple[list[StepHook], Callable] | None = None

    def serves(self, model: keras.Model) -> bool:
        """Say whether a new fit can use this hook, and so needs no new trace."""
        return self._traced_for == _trace_key(model)

    def cells(self) -> list[_backend.Cell]:
        """Return the arrays that the hook uses, making them on first call."""
        raise NotImplementedError

    def around_update(
        self, grads: list, variables: list[keras.Variable], loss_scale: Callable
    ) -> AbstractContextManager:
        raise NotImplementedError

    def after_step(self, logs: dict) -> None:
        """See what `train_step` returned."""


def _trace_key(model: keras.Model) -> list:
    return [model.train_function, *map(id, model.trainable_variables)]


class Detour:
    """Stands in for `train_function` for one call."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.original = model, model.train_function
        self.history = vars(model).get("history")
        self.hooks: list[StepHook] = []
        self.taps: list[Batches] = []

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
        for batches in self.taps:
            arguments = _backend.with_tap(self.model, arguments, batches.keep)
        if not self.hooks:
            return self.original(*arguments)
        first, *others = self.hooks
        if first.twin is None or first.twin[0] != others:
            first.twin = (others, _make_twin(self.model, self.hooks))
        return first.twin[1](*arguments)


def _make_twin(model: keras.Model, hooks: list[StepHook]) -> Callable:
    train_step = model.train_step
    # A GAN keeps its optimizers in attributes of its own.
    optimizers = {id(v): v for v in vars(model).values() if isinstance(v, keras.Optimizer)}

    @contextmanager
    def around(*update: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook.around_update(*update))
            yield

    def step(*args: Any) -> Any:
        with ExitStack() as stack:
            for optimizer in optimizers.values():
                stack.enter_context(_backend.observed_updates(optimizer, around))
            result = train_step(*args)
        for hook in hooks:
            # A stateless step returns its state as well.
            hook.after_step((result[0] if isinstance(result, tuple) else result) or {})
        return result

    def cells() -> list[_backend.Cell]:
        return [cell for hook in hooks for cell in hook.cells()]

    return _backend.make_train_function(model, step, cells)

"""Run callback code inside the compiled training step, and leave no trace in the model.

The model keeps its own `train_function`. Before each batch, a callback swaps in a `_Detour`,
whose first act is to swap the original back. It then runs a twin of that function, in which each
optimizer update is wrapped by the callbacks. So nothing needs undoing after an exception.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras

from keras_vanish import _backend
from keras_vanish.callbacks._base import FitCallback


class StepCallback(FitCallback):
    """A callback that takes part in each optimizer update."""

    def __init__(self) -> None:
        super().__init__()
        self._twin: tuple[list, Callable] | None = None
        self._setup = object()
        self._traced_for: list = []
        # On JAX, reading `self.model` syncs all state: slow for each batch, and wrong in mid-step.
        self._unsynced_model: Any = None

    def cells(self) -> list[_backend.Cell]:
        """Return the arrays that `around_update` uses, making them on first call."""
        raise NotImplementedError

    def drop_cells(self) -> None:
        """Forget the cells, because the next step trains other variables."""
        raise NotImplementedError

    def around_update(
        self, grads: list, variables: list[keras.Variable], loss_scale: Callable
    ) -> AbstractContextManager:
        """Wrap an update. It is traced once, so it may keep state only in `cells`."""
        raise NotImplementedError

    def on_train_begin(self, logs: dict | None = None) -> None:
        super().on_train_begin(logs)
        self._unsynced_model = self.model
        # Last of all, so that no other callback can raise while the detour is in place.
        arm = keras.callbacks.LambdaCallback(on_train_batch_begin=self._arm)
        self._rearrange(lambda callbacks: [*callbacks, arm])
        self.model.make_train_function()
        if isinstance(self.model.train_function, _Detour):
            # Ctrl-C struck in the instant between our batch hook and the step of an earlier fit.
            self.model.__dict__["train_function"] = self.model.train_function.original
        # A second fit of the same compiled model needs no new trace.
        traced_for = [self.model.train_function, *map(id, self.model.trainable_variables)]
        if traced_for != self._traced_for:
            self._traced_for, self._setup = traced_for, object()
            self.drop_cells()

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        if "callbacks" not in self._fit:  # A hand-written loop around `train_on_batch`.
            self._arm(batch, logs)

    def _arm(self, batch: int, logs: dict | None = None) -> None:
        attributes = self._unsynced_model.__dict__
        detour = attributes["train_function"]
        if not isinstance(detour, _Detour):
            detour = attributes["train_function"] = _Detour(detour, attributes)
        detour.callbacks.append(self)


class _Detour:
    def __init__(self, original: Callable, attributes: dict[str, Any]) -> None:
        self.original, self.attributes = original, attributes
        self.history = attributes.get("history")
        self.callbacks: list[StepCallback] = []

    def __call__(self, *args: Any) -> Any:
        self.attributes["train_function"] = self.original
        # Each `fit` makes a new History, so another one means that ours was interrupted.
        if self.attributes.get("history") is not self.history:
            return self.original(*args)
        owner = self.callbacks[0]
        key = [self.original, *(callback._setup for callback in self.callbacks)]
        if owner._twin is None or owner._twin[0] != key:
            owner._twin = (key, _make_twin(owner._unsynced_model, self.callbacks))
        return owner._twin[1](*args)


def _make_twin(model: keras.Model, callbacks: list[StepCallback]) -> Callable:
    train_step = model.train_step
    # A GAN keeps its optimizers in attributes of its own.
    optimizers = {id(v): v for v in vars(model).values() if isinstance(v, keras.Optimizer)}

    @contextmanager
    def around(*update: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in callbacks:
                stack.enter_context(callback.around_update(*update))
            yield

    def step(*args: Any) -> Any:
        with ExitStack() as stack:
            for optimizer in optimizers.values():
                stack.enter_context(_backend.observed_updates(optimizer, around))
            return train_step(*args)

    def cells() -> list[_backend.Cell]:
        return [cell for callback in callbacks for cell in callback.cells()]

    return _backend.make_train_function(model, step, cells)

"""A callback that prunes the smallest weights, gradually, during `fit`."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_vanish import _backend, _checks, _structure
from keras_vanish._backend import keras_internals
from keras_vanish.callbacks import _masks
from keras_vanish.callbacks._step import StepCallback
from keras_vanish.callbacks.plateau_stopping import PlateauStopping
from keras_vanish.layers import DeepStack

_WINDOW_SHARE = 0.6
_STEPS_PER_ROUND, _FEWEST_ROUNDS, _MOST_ROUNDS = 100, 8, 50


class MagnitudePruning(StepCallback):
    """Sets the smallest weights to zero on a cubic schedule, and keeps them there.

    The sparsity at progress `p` through the window is `sparsity * (1 - (1 - p) ** 3)`. Kernels
    are pruned; biases, normalisation gains, embeddings and frozen layers are not. The model
    gains no wrapper or mask. `PlateauStopping` and `EarlyStopping` in the same `fit` wait for
    the end of the window, so the weights that they restore are fully pruned.

    Args:
        sparsity: The final fraction of zeros.
        scope: "layer" prunes each kernel by that fraction; "global" ranks all of them together.
        start_epoch: Pruning starts with this epoch. The default is the fit's first.
        end_epoch: `sparsity` is reached as this epoch begins. The default is 60% of the way from
            `start_epoch` to the end of the fit, which leaves time to recover.
        exclude: Layers, or their names, to leave whole.

    Attributes:
        current_sparsity: The fraction of the prunable weights that is pruned now. It is also
            in `logs`, as `sparsity`.
    """

    def __init__(
        self,
        sparsity: float = 0.8,
        scope: str = "layer",
        start_epoch: int | None = None,
        end_epoch: int | None = None,
        exclude: Sequence[str | keras.Layer] = (),
    ) -> None:
        super().__init__()
        self.sparsity = _checks.number("sparsity", sparsity, 0.8, below=1)
        self.scope = _checks.choice("scope", scope, ("layer", "global"))
        if start_epoch is not None:
            start_epoch = _checks.integer("start_epoch", start_epoch, 0, low=0)
        if end_epoch is not None:
            first = start_epoch or 0
            end_epoch = _checks.integer("end_epoch", end_epoch, first + 5, low=first)
        if not isinstance(exclude, list | tuple) or not all(
            isinstance(item, str | keras.Layer) for item in exclude
        ):
            rule = "a list of layers or layer names"
            raise _checks.refusal("exclude", rule, exclude, "Try exclude=[model.layers[-1]].")
        self.start_epoch, self.end_epoch, self.exclude = start_epoch, end_epoch, exclude
        self.current_sparsity = 0.0
        self._kernels: list[tuple[_structure.Part, keras.Variable, _backend.Cell]] = []

    def on_train_begin(self, logs: dict | None = None) -> None:
        super().on_train_begin(logs)
        epochs, first = self.params["epochs"], self._fit.get("initial_epoch", 0)
        for name, value in (("start_epoch", self.start_epoch), ("end_epoch", self.end_epoch)):
            if value is not None and value > (last := epochs - (name == "start_epoch")):
                rule = f"at most {last} in a fit of {epochs} epochs"
                raise _checks.refusal(name, rule, value, "Lower it, or train for more epochs.")
        start = first if self.start_epoch is None else self.start_epoch
        self._set_window(start, self.end_epoch)
        self._steps, self._round, self.current_sparsity = self.params["steps"], -1.0, 0.0
        if self.model.built:
            self._select()

    def _set_window(self, start: int, end: float | None) -> None:
        if end is None:
            end = start + _WINDOW_SHARE * (self.params["epochs"] - start)
        self._start, self._end = min(start, end), end

    def _arranged(self, callbacks: list) -> list:
        stoppers = (PlateauStopping, keras.callbacks.EarlyStopping)
        others = [_Waiting(c, self) if isinstance(c, stoppers) else c for c in callbacks]
        # First, to write `logs` for the others; and last, to prune whatever weights they restore.
        finish = keras.callbacks.LambdaCallback(on_train_end=lambda logs: self._finish())
        return [self, *(c for c in others if c is not self), finish]

    def start(self, epoch: int) -> None:
        self._rearrange(self._arranged)
        # The masks need no backup: they are the zeros of the restored weights.
        saved = self._backup.load("schedule") if epoch else {}
        if saved:
            self._set_window(saved["start"], saved["end"])
            self._steps = self._steps or saved["steps"]

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._epoch, self._batch = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        self._batch = batch
        self._advance(self._epoch + (batch / self._steps if self._steps else 0))
        super().on_train_batch_begin(batch, logs)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._steps = self._steps or self._batch + 1
        if epoch + 1 == self.params["epochs"] and self._round < 1:
            self._advance(epoch + 1)
            self._apply_masks()
        self._backup.save(
            "schedule", {"start": self._start, "end": self._end, "steps": self._steps}
        )
        if logs is not None:
            logs["sparsity"] = self.current_sparsity

    def _advance(self, epochs_done: float) -> None:
        """Prune again if a new round is due."""
        window = self._end - self._start
        rounds = int(window * (self._steps or 0)) // _STEPS_PER_ROUND
        rounds = min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)
        if epochs_done >= self._end:
            due = rounds
        else:
            due = int(max(epochs_done - self._start, 0) / window * rounds) if window else 0
        if due / rounds > self._round and self.model.built:
            self._round = due / rounds
            self._prune(_masks.cubic_schedule(self.sparsity, self._round))

    def _prune(self, sparsity: float) -> None:
        """Choose new masks. The next update applies them."""
        self.cells()
        blocks = [
            _structure.applied_value(part, kernel).reshape(len(part.row_names), -1)
            for part, kernel, _ in self._kernels
        ]
        masks = _masks.keep_largest(blocks, sparsity, self.sparsity, self.scope)
        for (part, kernel, cell), mask in zip(self._kernels, masks):
            keep = mask.reshape(kernel.shape)
            cell.set(keep.astype(_backend.mask_dtype(kernel.dtype), copy=False))
            if isinstance(part.layer, DeepStack):
                part.layer.prune(keep)
        kept = int(sum(map(np.count_nonzero, masks)))
        self.current_sparsity = 1 - kept / sum(mask.size for mask in masks)

    def _apply_masks(self) -> None:
        for part, kernel, cell in self._kernels:
            keep = _backend.host_view(cell.value) > 0
            if isinstance(part.layer, DeepStack):
                part.layer.prune(keep)
            else:
                # Adding 0 turns -0.0 into 0.0, which compresses better.
                kernel.assign(_backend.host_view(kernel.value) * keep + 0)

    def _finish(self) -> None:
        if self._round < 0:
            return
        # Averaged or restored weights have replaced the ones that the step masked.
        self._apply_masks()
        if self._round < 1:
            warnings.warn(
                f"Training stopped before pruning ended, at sparsity {self.current_sparsity:.2f} "
                f"of {self.sparsity}. Fit again with the same callback to go on.",
                stacklevel=2,
            )

    def _select(self) -> list[tuple[_structure.Part, keras.Variable]]:
        parts = _structure.parts(self.model)
        named = {part.name: part.layer for part in parts} | {x.name: x for x in self.model.layers}
        spared: set[int] = set()
        for item in self.exclude:
            layer = named.get(item) if isinstance(item, str) else item
            if layer is None:
                rule = "layers of the model"
                raise _checks.refusal("exclude", rule, item, "See `model.summary()` for the names.")
            spared.update(map(id, layer.weights))
        chosen = {
            id(kernel): (part, kernel)
            for part in parts
            for kernel in _structure.kernels(part)
            if kernel.trainable and id(kernel) not in spared
        }
        if not chosen:
            rule = "a model with a trainable kernel to prune"
            raise _checks.refusal(
                "model", rule, self.model, "Unfreeze a layer or shorten `exclude`."
            )
        return list(chosen.values())

    def cells(self) -> list[_backend.Cell]:
        if not self._kernels:
            self._kernels = [
                (
                    part,
                    kernel,
                    _backend.Cell(np.ones(kernel.shape, _backend.mask_dtype(kernel.dtype))),
                )
                for part, kernel in self._select()
            ]
        return [cell for _, _, cell in self._kernels]

    def drop_cells(self) -> None:
        self._kernels = []

    @contextmanager
    def around_update(
        self, grads: list, variables: list[keras.Variable], loss_scale: Callable
    ) -> Iterator[None]:
        self.cells()
        with ExitStack() as stack:
            for _, kernel, cell in self._kernels:
                stack.enter_context(keras_internals.constrained(kernel, partial(_masked, cell)))
            yield


def _masked(mask: _backend.Cell, constraint: Callable | None, weight: Any) -> Any:
    if constraint is not None:
        # The user's constraint sees the pruned kernel, so that a norm it sets is the final one.
        weight = constraint(_masked(mask, None, weight))
    # On TensorFlow a product is several times faster than `where`.
    return weight * mask.value


class _Waiting:
    """Stands in for a stopper in one `fit`, and delays its start until pruning is over."""

    def __init__(self, stopper: keras.callbacks.Callback, pruning: MagnitudePruning) -> None:
        self.stopper, self.pruning = stopper, pruning

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stopper, name)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        # Validation must have seen the final mask, unless no such epoch is left.
        first = min(math.floor(self.pruning._end), self.pruning.params["epochs"] - 1)
        start = max(first, self.stopper.start_from_epoch)
        with _backend.replaced(self.stopper, "start_from_epoch", start):
            self.stopper.on_epoch_end(epoch, logs)

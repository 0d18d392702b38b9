"""A callback that prunes the smallest weights, gradually, during `fit`."""

import warnings
from collections.abc import Sequence

import keras

from keras_vanish import _checks
from keras_vanish._backend import keras_version
from keras_vanish._fit.callback import FitCallback
from keras_vanish.callbacks import _masks
from keras_vanish.callbacks._masking import MaskingHook, prunable

_WINDOW_SHARE = 0.6
_STEPS_PER_ROUND, _FEWEST_ROUNDS, _MOST_ROUNDS = 100, 8, 50
# A single pass over data of unknown length is planned as if it had this many steps.
_ASSUMED_STEPS = 500
# Whole numbers of weights can miss a sparsity by this much.
_SAME_SPARSITY = 0.005


class MagnitudePruning(FitCallback):
    """Sets the smallest weights to zero on a cubic schedule, and keeps them there.

    The sparsity at progress `p` through the window is `sparsity * (1 - (1 - p) ** 3)`. Kernels
    are pruned; biases, normalisation gains, embeddings and frozen layers are not. The model
    gains no wrapper or mask. In the same `fit`, `PlateauStopping`, `EarlyStopping` and a
    `ModelCheckpoint` with `save_best_only` choose their best epoch among the fully pruned ones.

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

    runs_in_step = _goes_first = True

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
        self.hook: MaskingHook | None = None
        # The window, in epochs, and the epoch at whose end pruning must be over in any case.
        self._start, self._end, self._last_epoch = 0.0, 0.0, 0
        self._steps: int | None = None
        self._epoch = self._batch = 0
        # How far through the window the masks are. Below 0 there are none yet.
        self._round = -1.0
        self._has_cut = False

    def on_train_begin(self, logs: dict | None = None) -> None:
        keras_version.require(self.model, type(self).__name__)
        if self.model.built:
            prunable(self.model, self.exclude)
        super().on_train_begin(logs)
        fit = self._fit
        first, epochs = fit.epochs.start, fit.epochs.stop
        if not (fit.is_seen or epochs):
            remedy = "In a loop of your own, pass `epochs` and `steps` to the CallbackList."
            raise _checks.refusal("epochs", "known, to plan the pruning", None, remedy)
        for name, value in (("start_epoch", self.start_epoch), ("end_epoch", self.end_epoch)):
            if value is not None and value > (last := epochs - (name == "start_epoch")):
                rule = f"at most {last} in a fit of {epochs} epochs"
                raise _checks.refusal(name, rule, value, "Lower it, or train for more epochs.")
        start, end = first if self.start_epoch is None else self.start_epoch, self.end_epoch
        self._steps = fit.steps
        if fit.is_one_pass or (len(fit.epochs) == 1 and not fit.steps):
            start, epochs, self._steps = first, first + 1, _ASSUMED_STEPS
            end = None if end is None or end > first else end
        self._end = start + _WINDOW_SHARE * (epochs - start) if end is None else end
        self._start, self._last_epoch = min(start, self._end), epochs - 1
        self._round, self._has_cut, self.current_sparsity = -1.0, False, 0.0
        if not (self.hook and self.hook.serves(self.model)):
            self.hook = MaskingHook(self.model, self.exclude)

    def start(self, epoch: int) -> None:
        # The masks need no backup: they are the zeros of the restored weights.
        if saved := self._backup.load("schedule") if epoch else {}:
            self._start, self._end = saved["start"], saved["end"]
            self._steps = self._steps or saved["steps"]

    def is_settled(self) -> bool:
        return self._round == 1

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._epoch, self._batch = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        self._batch = batch
        self._advance(self._epoch + (batch / self._steps if self._steps else 0))
        super().on_train_batch_begin(batch, logs)

    def on_test_begin(self, logs: dict | None = None) -> None:
        # The callback may also be given to `evaluate`, outside any fit.
        if self._running and self._running.is_training:
            self._catch_up()

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._catch_up()
        self._steps = self._steps or self._batch + 1
        schedule = {"start": self._start, "end": self._end, "steps": self._steps}
        self._backup.save("schedule", schedule)
        if logs is not None:
            logs["sparsity"] = self.current_sparsity

    def _catch_up(self) -> None:
        """Give the model the form that it would have if the fit ended now, before it is judged."""
        assert self.hook
        if self._epoch >= self._last_epoch:
            self._advance(self._epoch + 1)
        self.hook.flush()

    def _advance(self, epochs_done: float) -> None:
        """Prune again if a new round is due."""
        assert self.hook
        window = self._end - self._start
        rounds = int(window * (self._steps or 0)) // _STEPS_PER_ROUND
        rounds = min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)
        if epochs_done >= self._end:
            due = rounds
        else:
            due = int(max(epochs_done - self._start, 0) / window * rounds) if window else 0
        if due / rounds <= self._round or not self.model.built:
            return
        if self._round < 0:
            self._has_cut = self.hook.sparsity() < self.sparsity - _SAME_SPARSITY
        self._round = due / rounds
        now = _masks.cubic_schedule(self.sparsity, self._round)
        self.current_sparsity = self.hook.prune(now, self.sparsity, self.scope)
        if self._round == 1 and self._has_cut:
            self._fit.forget_best_checkpoints()

    def on_compile(self) -> None:
        # Other layers may be trainable now. The masks are made again from the zeros.
        assert self.hook
        model = self.model
        self.hook.flush()
        self.hook = MaskingHook(model, self.exclude)
        if self._round >= 0:
            now = _masks.cubic_schedule(self.sparsity, self._round)
            self.current_sparsity = self.hook.prune(now, self.sparsity, self.scope)

    def on_rollback(self) -> None:
        assert self.hook
        self.hook.flush(is_stale=True)

    def on_interrupt(self) -> None:
        if self.hook and self.model.built:
            self.hook.flush()

    def finish(self) -> None:
        if not (self.hook and self.model.built and self._fit.epochs):
            return
        # A stopper may have gone back to an earlier epoch, or no epoch was left after a crash.
        wanted = self.current_sparsity if self._round == 1 else self.sparsity
        self.current_sparsity = min(self.hook.sparsity(), wanted)
        if self.current_sparsity < wanted - _SAME_SPARSITY:
            warnings.warn(
                f"Training stopped before pruning ended, at sparsity {self.current_sparsity:.2f} "
                f"of {self.sparsity}. Fit again with the same callback to go on.",
                stacklevel=2,
            )

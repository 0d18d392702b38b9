"""The `fit` call that is running: its settings, its callbacks, and the order in which they run.

For one fit, a `RunningFit` is the only member of Keras's `CallbackList`, and passes each hook on
to the user's callbacks. That is the one place where we come between Keras and a callback.
"""

import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
from keras import callbacks as stock

from keras_vanish import _backend, _checks, _data, _hooks, _metrics
from keras_vanish._backend import keras_internals, keras_version
from keras_vanish._fit.backup import Backup
from keras_vanish._fit.batches import Batches, RecentCalls
from keras_vanish._fit.detour import Detour, StepHook
from keras_vanish._fit.recorder import Recorder
from keras_vanish._fit.snapshot import Snapshot
from keras_vanish._measure import standing
from keras_vanish._progress import Standing
from keras_vanish.history import Event

if TYPE_CHECKING:
    from keras_vanish._fit.callback import FitCallback, StepReader

_ONLY_READ_BETWEEN_STEPS = (
    stock.BackupAndRestore, stock.ModelCheckpoint, stock.ProgbarLogger, stock.TensorBoard,
    stock.TerminateOnNaN,
)  # fmt: skip


class RunningFit:
    """What our callbacks know of their fit.

    Attributes:
        is_seen: False in a training loop of the user's own, where only `params` is known.
        epochs: The epochs that were asked for, before any resuming.
        steps: The batches in an epoch, if known.
        validated: Says whether Keras validates after a given epoch. None if not known.
        is_one_pass: Whether the data runs out for good after one epoch.
        is_training: False once the fit is known to be over.
        first_epoch: The epoch at which training began, once it has.
        batches: Some from the first epoch, without those that the guard skipped.
        recent: The latest calls of the step, if the guard has asked for them.
        missing_names: The undocumented names that this Keras lacks.
        events: What the guard has done.
    """

    def __init__(self, model: keras.Model, params: dict, found: dict[str, Any]) -> None:
        self.model, self.is_seen = model, bool(found)
        self.members: list[FitCallback] = []
        self.batches = Batches()
        self.recent: RecentCalls | None = None
        self.missing_names = keras_version.missing_names(model)
        self.recorder: Recorder | None = None
        self.readers: list[StepReader] = []
        self.events: list[Event] = []
        self.first_epoch: int | None = None
        self.epochs = range(found.get("initial_epoch", 0), {**params, **found}.get("epochs", 0))
        self.steps = found["epoch_iterator"].num_batches if found else params.get("steps")
        self.is_one_pass = isinstance(found.get("x"), Iterator) and not self.steps
        self.validated: Callable[[int], bool] | None = None
        if found:
            frequency = [] if found["validation_data"] is None else found["validation_freq"]
            self.validated = partial(_validates_after, frequency)
        self._loss = None if self.missing_names else keras_internals.copy_of_loss(model)
        self._train_function = model.train_function
        self._list = found.get("callbacks")
        self._listed: list = list(self._list.callbacks) if self._list else []
        # Those of ours that write `logs` or change weights come before anyone reads either.
        self._ordered = sorted(self._listed, key=lambda c: not getattr(c, "_goes_first", False))
        # A checkpoint that has judged nothing yet holds the user's own threshold, if any.
        checkpoints = self.siblings(stock.ModelCheckpoint)
        self._thresholds = {c: c.best for c in checkpoints if c.monitor_op is None}
        self.is_training = True
        self._epoch, self._is_interrupted = -1, False
        self._failed: set[FitCallback] = set()

    @classmethod
    def join(cls, member: "FitCallback") -> "RunningFit":
        """Return the view of the fit that has just called `member.on_train_begin`."""
        found = keras_internals.fit_locals(member.model)
        fit = _installed(found) or cls(member.model, member.params or {}, found)
        if fit.missing_names and member.runs_in_step:
            fit._release()
            raise keras_version.unsupported(type(member).__name__, fit.missing_names)
        fit.members.append(member)
        if found:
            fit._install()
        else:
            warnings.warn(
                f"{type(member).__name__} is not being called by Keras's `fit`, so it cannot see "
                "the other callbacks. It will not resume with BackupAndRestore or order itself "
                "among them. Call `model.fit`, or `super().fit` in an override.",
                stacklevel=3,
            )
        return fit

    def _install(self) -> None:
        assert self._list
        self._list.callbacks = [self]
        self._list.on_train_batch_end = self._end_batch

    def _end_batch(self, *args: Any, **kwargs: Any) -> None:
        # Keras fetches each step's logs in a thread even if nobody wants them. Sparing it that
        # pays for much of what our hooks cost.
        if any(_hooks.has_any(callback, _hooks.AFTER_STEP) for callback in self._listed):
            assert self._list
            type(self._list).on_train_batch_end(self._list, *args, **kwargs)

    def siblings(self, kind: type) -> list:
        return [callback for callback in self._listed if isinstance(callback, kind)]

    def require_validation(self, monitor: str) -> None:
        if self.validated and self.epochs and not any(map(self.validated, self.epochs)):
            self._release()
            raise _metrics.not_validated(monitor)

    def backup_for(self, member: "FitCallback") -> Backup:
        folders = [callback.backup_dir for callback in self.siblings(stock.BackupAndRestore)]
        if not folders:
            return Backup()
        name = type(member).__name__
        if "://" in str(folders[0]):
            message = (
                f"{name} cannot keep its state in a remote `backup_dir`, so it will not resume."
            )
            warnings.warn(message, stacklevel=3)
            return Backup()
        turn = [other for other in self.members if isinstance(other, type(member))].index(member)
        return Backup(folders[0], f"{name}_{turn}", writes=_backend.is_chief(self.model))

    @property
    def is_settled(self) -> bool:
        """False while pruning goes on: such an epoch must not be kept as the best one."""
        return all(member.is_settled() for member in self.members)

    @property
    def validates_averages(self) -> bool:
        """Whether validation saw moving averages that the model does not hold now."""
        swaps = self.siblings(stock.SwapEMAWeights)
        return any(not keras_internals.has_swapped(swap) for swap in swaps)

    @property
    def is_last_epoch(self) -> bool:
        return self._epoch + 1 == self.epochs.stop

    def synced_model(self) -> keras.Model:
        """On JAX the variables are empty in mid-epoch, until a callback's `model` is read."""
        return self.members[0].model if self.is_training else self.model

    def measure(
        self, snapshot: Snapshot | None = None, batches: list | None = None, training: bool = True
    ) -> standing.Measured:
        """Compare the model, or a snapshot of it, with a constant on batches that were kept."""
        if self.missing_names:
            why = f"Keras {keras.__version__} lacks {', '.join(self.missing_names)}"
            return standing.Measured(Standing(obstacle=why), [])
        if not (kept := batches or self.batches.kept):
            return standing.Measured(Standing(obstacle="no training batch was seen"), [])
        model, weights = self.synced_model(), snapshot.weights if snapshot else []
        draw = partial(_data.sample, model, iter(kept))
        return standing.measure(model, self._loss, draw, weights, training=training)

    @contextmanager
    def contained(self, callback: Any, task: str) -> Iterator[None]:
        """Turn an error of ours into a warning, which is given once. The fit is worth more."""
        try:
            yield
        except Exception as error:
            # A metric that never comes is the user's to hear of at once.
            is_refused = isinstance(error, _checks.Refusal) and task.startswith("on_")
            if callback not in self.members or is_refused or self.first_epoch is None:
                raise
            if callback not in self._failed:
                self._failed.add(callback)
                warnings.warn(
                    f"{type(callback).__name__} failed in `{task}` ({error!r}). Training goes on, "
                    "but this callback's results may be incomplete.",
                    stacklevel=2,
                )

    def forget_best_checkpoints(self) -> None:
        """Make each `ModelCheckpoint` replace what it has saved, whatever the next score."""
        for checkpoint in self.siblings(stock.ModelCheckpoint):
            if checkpoint.best != self._thresholds.get(checkpoint):
                checkpoint.best = None

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self.first_epoch is None:
            self.first_epoch, self._train_function = epoch, self.model.train_function
            for member in self.members:
                member.start(epoch)
            if self.recorder and self.recorder.is_guarded:
                self.recorder.journal.is_open = self._suits_journal()
        if self.recorder:
            self.recorder.begin_epoch()

    def _suits_journal(self) -> bool:
        is_plain = len(self.hooks) == 1 and not keras_internals.has_own(self.model, "train_step")
        return is_plain and self.is_seen and _backend.undoing_is_slow(self.model)

    def _may_write_between_steps(self) -> bool:
        """A journal would not repeat what such a callback does to the rate or the weights."""
        return any(
            _hooks.has_any(callback, _hooks.BEFORE_STEP + _hooks.AFTER_STEP)
            for callback in self._listed
            if callback not in self.members and type(callback) not in _ONLY_READ_BETWEEN_STEPS
        )

    @property
    def hooks(self) -> list[StepHook]:
        # The recorder comes first and so lies innermost, where it may put off an update.
        every = dict.fromkeys([self.recorder, *(member.hook for member in self.members)])
        return [hook for hook in every if hook]

    def read_steps(self) -> bool:
        """Hand any new steps to the readers, and say whether there were some."""
        if not (steps := self.recorder and self.recorder.read(self._epoch)):
            return False
        self.batches.discard(set(steps.numbers[steps.skipped].tolist()))
        for reader in self.readers:
            with self.contained(reader, "read"):
                reader.read(steps)
        return True

    def end_epoch(self) -> None:
        """Read an epoch's last steps. It may be called again, and then does nothing."""
        if self.read_steps():
            for member in self.members:
                with self.contained(member, "before_judging"):
                    member.before_judging()

    def _follow_compile(self) -> None:
        """Move the hooks into the new step that a callback has made."""
        # Whatever a reader would try out now would run on the wrong optimizer.
        self.recent = None
        self.read_steps()
        self._train_function = self.model.train_function
        self._loss = None if self.missing_names else keras_internals.copy_of_loss(self.model)
        if earlier := self.recorder:
            self.recorder = Recorder(self.model, earlier.is_guarded)
            self.recorder.go_on_from(earlier)
            self.recorder.journal.is_open = earlier.journal.is_open
        for member in self.members:
            with self.contained(member, "on_compile"):
                member.on_compile()
        if self.recorder and not self._suits_journal():
            self.recorder.journal.close()

    def prepare_step(self, batch: int) -> None:
        if self.model.train_function is not self._train_function and self.is_seen:
            self._follow_compile()
        step, recorder, taps = None, self.recorder, []
        if recorder:
            if recorder.is_full:
                self.read_steps()
            step = recorder.begin_call(batch)
        is_wanted = self._epoch == self.first_epoch and any(m.needs_batches for m in self.members)
        if is_wanted and not self.missing_names and self.batches.is_due():
            taps.append(partial(self._keep_batch, step))
        is_last = batch + self.model.steps_per_execution >= (self.steps or math.inf)
        if self.recent and step is not None and self.recent.is_due(is_last and self.is_last_epoch):
            taps.append(partial(self.recent.keep, step))
        if (hooks := self.hooks) or taps:
            detour = Detour.into(self.model)
            detour.hooks += hooks
            detour.taps += taps
            if recorder and recorder.journal.is_open:
                if recorder.is_capped or self._may_write_between_steps():
                    recorder.journal.close()
                else:
                    detour.journal = recorder.journal, recorder.without_undoing

    def _keep_batch(self, step: int | None, data: list) -> None:
        self.batches.keep(step, _backend.batches_in(self.model, data)[0])

    # Ctrl-C. Keras tells no callback of it, and it may strike when JAX holds no valid weights.
    # So it is put off until the next hook, and raised there. A second one is not put off.

    def catch_ctrl_c(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self.is_seen and is_main and is_free and not self._is_interrupted:
            signal.signal(signal.SIGINT, _put_off_ctrl_c)

    def _release(self) -> None:
        self.is_training, self.recent = False, None
        if self.recorder:
            self.recorder.journal.close()
        if self._list:
            self._list.callbacks = self._listed
            vars(self._list).pop("on_train_batch_end", None)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is _put_off_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    # The hooks, as Keras calls them.

    def __getattr__(self, hook: str) -> Callable:
        if not hook.startswith(("on_", "set_")):
            raise AttributeError(hook)
        return partial(self._send, hook)

    def _send(self, hook: str, *args: Any, **kwargs: Any) -> None:
        try:
            if self._is_interrupted and hook.endswith("_begin"):
                raise KeyboardInterrupt
            if hook == "on_epoch_begin":
                self.begin_epoch(args[0])
            for callback in self._ordered:
                judges = hook == "on_epoch_end" and isinstance(callback, stock.EarlyStopping)
                if not judges or self.is_settled:
                    with self.contained(callback, hook):
                        getattr(callback, hook)(*args, **kwargs)
            # Last of all, so that no callback can raise while the detour is in place.
            if hook == "on_train_batch_begin":
                self.prepare_step(args[0])
        except BaseException as error:
            self._release()
            if isinstance(error, KeyboardInterrupt):
                for member in self.members:
                    member.on_interrupt()
            raise

    def on_train_begin(self, logs: dict | None = None) -> None:
        """Reached only through a `CallbackList` that is used again after its fit failed."""
        self._release()
        for callback in self._listed:
            callback.on_train_begin(logs)

    def on_train_end(self, logs: dict | None = None) -> None:
        if self.first_epoch is None:
            # After a crash in the last epoch's hooks, a resumed fit has no epoch left to begin.
            self.begin_epoch(keras_internals.resumed_epoch(self.model) or self.epochs.start)
        self._send("on_train_end", logs)
        self._release()
        for member in self.members:
            with self.contained(member, "finish"):
                member.finish()
        if self._is_interrupted:
            raise KeyboardInterrupt


def _validates_after(frequency: int | list[int], epoch: int) -> bool:
    return (epoch + 1) % frequency == 0 if isinstance(frequency, int) else epoch + 1 in frequency


def _installed(found: dict[str, Any]) -> RunningFit | None:
    listed = getattr(found.get("callbacks"), "callbacks", [])
    return next((member for member in listed if isinstance(member, RunningFit)), None)


def _put_off_ctrl_c(*_: Any) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # An error in the step ends a fit without a word to us, and leaves this handler behind.
    if (fit := _installed(keras_internals.fit_locals(None))) is None:
        raise KeyboardInterrupt
    fit._is_interrupted = True

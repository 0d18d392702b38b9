"""The base classes of our callbacks."""

from typing import Any

import keras

from keras_vanish._evidence import Steps
from keras_vanish._fit.backup import Backup
from keras_vanish._fit.detour import StepHook
from keras_vanish._fit.recorder import Recorder
from keras_vanish._fit.running import RunningFit


class FitCallback(keras.callbacks.Callback):
    """A callback with a view of its `fit`, a backup, and perhaps a hook inside the step."""

    # Lets Keras keep dispatching batch hooks in the background.
    async_safe = True
    # Whether `RunningFit.batches` must be filled.
    needs_batches = False
    # Whether it has a hook inside the step, which rests on Keras's undocumented names.
    runs_in_step = False
    # Whether it runs before the user's other callbacks.
    _goes_first = False

    def __init__(self) -> None:
        super().__init__()
        self.hook: StepHook | None = None
        self._running: RunningFit | None = None
        self._backup = Backup()

    @property
    def _fit(self) -> RunningFit:
        if self._running is None:
            raise RuntimeError("This callback has no fit. Call its `on_train_begin` first.")
        return self._running

    def start(self, epoch: int) -> None:
        """Prepare to train from `epoch`, which `BackupAndRestore` may have chosen."""

    def is_settled(self) -> bool:
        """Say whether the model has its final form, so that an epoch may count as the best."""
        return True

    def before_judging(self) -> None:
        """Act once an epoch's last step has been read, before the model is validated or saved."""

    def on_compile(self) -> None:
        """Act after a callback has given the model a new step, before that first runs."""

    def on_rollback(self) -> None:
        """Act after the guard has put back the weights of an earlier step."""

    def on_interrupt(self) -> None:
        """Act on Ctrl-C, after which Keras calls no `on_train_end`."""

    def finish(self) -> None:
        """Act after every callback's `on_train_end`."""

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._running = RunningFit.join(self)
        self._backup = self._running.backup_for(self)

    # In a loop of the user's own, each callback drives its own view.

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        if not self._fit.is_seen:
            self._fit.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        if not self._fit.is_seen:
            self._fit.prepare_step(batch)

    def on_train_end(self, logs: dict | None = None) -> None:
        if not self._fit.is_seen:
            self.finish()

    def __getstate__(self) -> dict[str, Any]:
        """Keep settings and results. The model and the compiled step belong to this process."""
        return {**vars(self), "_model": None, "hook": None, "_running": None, "_backup": Backup()}


class StepReader(FitCallback):
    """A callback that is handed the figures of every step. All in one fit share one `Recorder`."""

    runs_in_step = _goes_first = True
    # Whether bad steps must be undone.
    guards = False

    @property
    def _recorder(self) -> Recorder:
        assert self._fit.recorder
        return self._fit.recorder

    def start(self, epoch: int) -> None:
        fit = self._fit
        if fit.recorder is None:
            readers = [member for member in fit.members if isinstance(member, StepReader)]
            guards = any(reader.guards for reader in readers)
            # That of an earlier fit is traced already.
            old = (reader.hook for reader in readers if isinstance(reader.hook, Recorder))
            fitting = (hook for hook in old if hook.is_guarded == guards and hook.serves(fit.model))
            fit.recorder = next(fitting, None) or Recorder(fit.model, guards)
            fit.recorder.reset()
        self.hook = fit.recorder
        fit.readers.append(self)

    def on_compile(self) -> None:
        self.hook = self._recorder

    def read(self, steps: Steps) -> None:
        """Take the steps since the last reading."""
        raise NotImplementedError

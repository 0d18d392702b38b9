"""A callback that records the gradient of every layer during `fit`."""

import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np

from keras_vanish import _backend, _checks, _tables
from keras_vanish._structure import LayerTable
from keras_vanish.callbacks._norm_recorder import NormRecorder
from keras_vanish.callbacks._step import StepCallback
from keras_vanish.diagnosis import Report, from_history
from keras_vanish.diagnosis.report import some_names
from keras_vanish.history import EpochRecord, GradientHistory

_TENSORBOARD_LAYERS = 500


class GradientMonitor(StepCallback):
    """Records the L2 norm of each layer's gradient at every training step.

    It sees the gradients that the optimizer is given, unscaled and before clipping and noise,
    and does not change training. Each epoch it adds the smallest and the largest layer norm to
    `logs`, as `grad_min` and `grad_max`.

    Args:
        per_step: Also keep every step's norms, in `history.step_norms`.
        log_dir: A local folder in which to write TensorBoard scalars.
        verbose: 1 prints one line if gradients vanish or explode; 0 is silent.

    Attributes:
        history: A `GradientHistory`. Each `fit` starts a new one, unless it continues from a
            later epoch through `initial_epoch` or `BackupAndRestore`.
    """

    def __init__(
        self, per_step: bool = False, log_dir: str | os.PathLike | None = None, verbose: int = 1
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike | None) or "://" in str(log_dir):
            raise _checks.refusal("log_dir", "a local path or None", log_dir, "Try log_dir='logs'.")
        self.per_step = _checks.flag("per_step", per_step)
        self.log_dir = log_dir
        self.verbose = _checks.choice("verbose", verbose, (1, 0))
        self.history = GradientHistory()
        self._recorder: NormRecorder | None = None
        self._writer: Any = None
        self._has_spoken = False
        self._setting = from_history.Setting()

    def on_train_begin(self, logs: dict | None = None) -> None:
        super().on_train_begin(logs)
        # Callbacks that read `logs` must come after the one that writes them.
        self._rearrange(lambda callbacks: sorted(callbacks, key=lambda c: c is not self))
        self._close_writer()
        if self.log_dir is not None and _backend.is_chief(self.model):
            self._writer = _open_writer(self.log_dir)
        self._has_spoken = False
        if self._recorder:
            self._recorder.reset()

    def start(self, epoch: int) -> None:
        earlier, saved = self.history, self._backup.load_epochs(epoch)
        if saved:
            layers = self._backup.load("layers")
            records = [EpochRecord(**record) for record in saved]
            earlier = GradientHistory(layers["names"].tolist(), layers["sizes"], records)
        records = [record for record in earlier.records if record.epoch < epoch]
        self.history = GradientHistory(earlier.layers, earlier.sizes, records)
        self._weight_norms = (
            LayerTable(self.model).weight_norms() if self.model.built else np.zeros(0)
        )

    def cells(self) -> list[_backend.Cell]:
        return self._ready_recorder().cells

    def drop_cells(self) -> None:
        self._recorder = None

    def _ready_recorder(self) -> NormRecorder:
        # On TensorFlow a model may have no weights until its first step is traced.
        self._recorder = self._recorder or NormRecorder(self._unsynced_model, self.per_step)
        return self._recorder

    def around_update(
        self, grads: list, variables: list[keras.Variable], loss_scale: Callable
    ) -> AbstractContextManager:
        self._ready_recorder().record(grads, variables, loss_scale)
        return nullcontext()

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        if self._recorder:
            self._recorder.before_call()
        super().on_train_batch_begin(batch, logs)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        recorder = self._ready_recorder()
        recorder.drain()
        if not recorder.steps:
            warnings.warn(
                "No gradient reached GradientMonitor, so it recorded nothing. The model needs "
                "trainable weights, and a custom `train_step` must call `self.optimizer`.",
                stacklevel=2,
            )
            if logs is not None:
                logs.update(grad_min=np.nan, grad_max=np.nan)
            return
        weight_norms = recorder.table.weight_norms()
        record = EpochRecord(
            epoch=epoch,
            steps=recorder.steps,
            non_finite_steps=recorder.non_finite_steps,
            norms=recorder.means(),
            weight_norms=weight_norms,
            first_step=recorder.first_step,
            step_norms=np.vstack(recorder.step_norms),
            first_weight_norms=self._weight_norms
            if self._weight_norms.shape == weight_norms.shape
            else weight_norms,
            first_loss=self._batch_loss("first"),
            loss=self._batch_loss("last"),
        )
        recorder.begin_epoch()
        self._weight_norms = weight_norms
        if self.history.layers != recorder.table.names or not self.history.records:
            self.history = GradientHistory(recorder.table.names, recorder.table.sizes)
        if epoch == self._first_epoch:
            self._backup.save("layers", {"names": self.history.layers, "sizes": self.history.sizes})
        self.history.records.append(record)
        self._backup.save(f"epoch_{epoch}", vars(record))
        if logs is not None:
            logs["grad_min"] = float(np.fmin.reduce(record.norms))
            logs["grad_max"] = float(np.fmax.reduce(record.norms))
        if self._writer:
            for row in _tables.spread(len(record.norms), _TENSORBOARD_LAYERS):
                tag = f"gradient_norm/{self.history.layers[row]}"
                self._writer.add_scalar(tag, record.norms[row], epoch)
            self._writer.flush()
        if epoch == self._first_epoch or len(self.history.records) == 1:
            self._setting = from_history.Setting.of(self.model, recorder.table)
        if self.verbose and not self._has_spoken:
            self._speak()

    def _speak(self) -> None:
        for finding in self.report().findings:
            if finding.kind in ("vanishing", "exploding") and not self._has_spoken:
                self._has_spoken = True
                what = f"gradients are {finding.kind} in {some_names(finding.layers)}"
                print(f"GradientMonitor: {what}. See monitor.report() or kv.diagnose(model, x, y).")

    def report(self) -> Report:
        """Judge the gradients seen so far by the rules of `kv.diagnose`."""
        self.history.require_data()
        return from_history.judge(self.history, self._setting)

    def on_train_end(self, logs: dict | None = None) -> None:
        self._close_writer()

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def summary(self) -> None:
        """Print each layer's gradient at the first step and in the last epoch."""
        history = self.history
        history.require_data()
        norms = history.norms[-1]
        columns = (history.layers, history.first_step, norms, history.rms[-1], history.ratios[-1])
        header = ("Layer", "First step", f"Epoch {history.epochs[-1] + 1}", "RMS", "Grad / weight")
        shown, caption = _tables.shown_layers(norms)
        notes = [caption]
        if np.isnan(norms).any():
            notes.append("A dash marks a layer that no finite gradient reached.")
        if history.non_finite_steps.any():
            notes.append(f"{history.non_finite_steps.sum()} steps had non-finite gradients.")
        rows = [[column[row] for column in columns] for row in shown]
        print(_tables.as_text(header, rows, "\n".join(filter(None, notes))))


def _open_writer(log_dir: str | os.PathLike) -> Any:
    try:
        os.makedirs(log_dir, exist_ok=True)
        tempfile.TemporaryFile(dir=str(log_dir)).close()
    except OSError as error:
        remedy = f"Choose another folder ({error.strerror})."
        raise _checks.refusal("log_dir", "a folder that can be written", log_dir, remedy) from error
    try:
        from tensorboard.summary import Writer
    except ImportError as error:
        raise ImportError("`log_dir` needs TensorBoard. Run `pip install tensorboard`.") from error
    return Writer(os.fspath(log_dir))

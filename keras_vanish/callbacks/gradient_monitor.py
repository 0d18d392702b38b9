"""A callback that records the gradient of every layer during `fit`."""

import math
import numbers
import os
import tempfile
import warnings
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_vanish import _backend, _checks, _metrics, _optimizers
from keras_vanish._evidence import Layer, Signal, Steps
from keras_vanish._evidence.whole import by_layer
from keras_vanish._fit.callback import StepReader
from keras_vanish._fit.snapshot import Snapshot
from keras_vanish._graph.structure import LayerTable, parts
from keras_vanish._measure import describing
from keras_vanish._measure.outputs import OutputWatch
from keras_vanish._measure.standing import Measured
from keras_vanish._progress import Standing
from keras_vanish._rules import from_history
from keras_vanish._rules.curve import Curve
from keras_vanish._show import tables
from keras_vanish.callbacks._epoch_totals import EpochTotals
from keras_vanish.diagnosis.report import Finding, Report, some_names
from keras_vanish.history import EpochRecord, Event, GradientHistory, by_name

_TENSORBOARD_LAYERS = 500
# Up to this many, the last weights are copied so that `report` can measure them when it is called.
# A larger model is measured at once, which takes little beside its training.
_KEPT_WEIGHTS = 2**24


class GradientMonitor(StepReader):
    """Records the L2 norm of each layer's gradient at every training step.

    It sees the gradients that the optimizer is given, unscaled and before clipping and noise,
    and does not change training. Each epoch it adds the smallest and the largest layer norm to
    `logs`, as `grad_min` and `grad_max`.

    Args:
        per_step: Also keep every step's norms, in `history.step_norms`.
        log_dir: A local folder in which to write TensorBoard scalars.
        verbose: 1 prints one line if gradients vanish or explode; 0 is silent.
        sample: Inputs, in any form that `fit` takes. At each epoch's end up to 128 rows of them
            are run, for `history.dead`, `history.saturated` and `history.output_spread`.

    Attributes:
        history: A `GradientHistory`. Each `fit` starts a new one, unless it continues from a
            later epoch through `initial_epoch` or `BackupAndRestore`.
    """

    needs_batches = True

    def __init__(
        self,
        per_step: bool = False,
        log_dir: str | os.PathLike | None = None,
        verbose: int = 1,
        *,
        sample: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike | None) or "://" in str(log_dir):
            raise _checks.refusal("log_dir", "a local path or None", log_dir, "Try log_dir='logs'.")
        self.per_step = _checks.flag("per_step", per_step)
        self.log_dir = log_dir
        self.verbose = _checks.choice("verbose", verbose, (1, 0))
        self.history = GradientHistory()
        if isinstance(sample, str | bytes | numbers.Number):
            raise _checks.refusal("sample", "inputs or None", sample, "Try sample=x[:128].")
        self.sample = sample
        self._totals, self._curve = EpochTotals(), Curve([])
        self._outputs: OutputWatch | None = None
        self._signals: tuple[Signal, ...] = ()
        self._writer: Any = None
        self._stays_silent = False
        self._setting = from_history.Setting()
        self._weight_norms = np.zeros(0)
        self._last_weights: Snapshot | None = None
        self._measured: Measured | None = None
        self._graph: list[Layer] = []
        # Those of the history's layers that are being trained now.
        self._trained: list[str] = []

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._close_writer()
        if self.log_dir is not None and _backend.is_chief(self.model):
            self._writer = _open_writer(self.log_dir)
        super().on_train_begin(logs)
        self._stays_silent = False
        self._last_weights = self._measured = None

    def start(self, epoch: int) -> None:
        super().start(epoch)
        earlier, self._weight_norms = self.history, np.zeros(0)
        self._totals, self._curve = EpochTotals(), Curve([])
        self._outputs, self._signals = None, ()
        if self.model.built:
            # A sample that does not suit the model is refused now, and not after an epoch.
            self._watch_outputs()
            table = LayerTable(self.model)
            self._weight_norms = table.weight_norms()
            self._setting = _setting_of(self.model, table)
            # The backup is of this very model, though Keras may have numbered its layers anew.
            saved = [EpochRecord(**record) for record in self._backup.load_epochs(epoch)]
            if saved := [record for record in saved if len(record.norms) == len(table.names)]:
                events = Event.from_json(self._backup.load("events").get("json", "[]"))
                earlier = GradientHistory(table.names, table.sizes, saved, events)
        records = [record for record in earlier.records if record.epoch < epoch]
        events = [event for event in earlier.events if event.epoch < epoch]
        self.history = GradientHistory(earlier.layers, earlier.sizes, records, events)
        self._trained = []
        self._recorder.count_from(sum(record.steps for record in records))

    def on_compile(self) -> None:
        super().on_compile()
        table = LayerTable(self.model)
        self._curve, self._weight_norms = Curve([]), table.weight_norms()
        self._setting = _setting_of(self.model, table)
        if self._outputs:
            self._outputs.follow_compile()

    def _watch_outputs(self) -> None:
        if self.sample is not None and not self._outputs:
            self._outputs = OutputWatch(self.model, self.sample)

    def _look_at_outputs(self) -> dict[str, np.ndarray]:
        self._signals = ()
        with self._fit.contained(self, "sample"):
            self._watch_outputs()
            if self._outputs:
                self._signals = self._outputs.signals(self._fit.batches.batch_size)
        found = by_layer(self._signals, len(LayerTable(self.model).names))
        return {key: found[key] for key in ("dead", "saturated", "output_spread") if key in found}

    def read(self, steps: Steps) -> None:
        table = self._recorder.ring.table
        if self._trained != table.names or not (self.history.records or self._totals.steps):
            self._follow_layers(table)
        if not self._totals.steps:
            self._totals = EpochTotals(len(self.history.layers))
        norms = by_name(steps.norms, table.names, self.history.layers)
        self._totals.add(replace(steps, norms=norms), self.per_step)
        # A guard follows the loss itself.
        if not self._recorder.is_guarded:
            self._curve = self._curve if self._curve.layers else Curve(table.names)
            self.history.events += self._curve.follow(steps)

    def _follow_layers(self, table: LayerTable) -> None:
        """Give the history a column for each layer that is trained now, or was earlier."""
        old, self._trained = self.history, table.names
        every = [name for part in parts(self.model) for name in part.row_names]
        if not (old.records or self._totals.steps) or not set(old.layers) <= set(every):
            self.history = GradientHistory(table.names, table.sizes)
            return
        known = {*old.layers, *table.names}
        layers = [name for name in every if name in known]
        self.history = old.for_layers(layers)
        self.history.sizes = np.maximum(
            self.history.sizes, by_name(table.sizes, table.names, layers, 0)
        )
        if self._totals.steps:
            self._totals.rename(old.layers, layers)

    def _note_guard(self) -> None:
        first = self._fit.first_epoch or 0
        if self._recorder.is_guarded:
            earlier = [event for event in self.history.events if event.epoch < first]
            self.history.events = earlier + [e for e in self._fit.events if e.epoch >= first]

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._fit.end_epoch()
        logs, totals, table = {} if logs is None else logs, self._totals, self._recorder.ring.table
        self._totals = EpochTotals()
        if not totals.has_gradients:
            warnings.warn(
                "No gradient reached GradientMonitor, so it recorded nothing. The model needs "
                "trainable weights, and a custom `train_step` must call `self.optimizer`.",
                stacklevel=2,
            )
            logs.update(grad_min=np.nan, grad_max=np.nan)
            return
        weight_norms = table.weight_norms()
        if self._weight_norms.shape != table.sizes.shape:
            # The model was built by its first step.
            self._setting, self._weight_norms = _setting_of(self.model, table), weight_norms
        of_table = {"weight_norms": weight_norms, "first_weight_norms": self._weight_norms}
        of_table |= self._look_at_outputs()
        record = EpochRecord(
            epoch=epoch,
            steps=totals.steps,
            non_finite_steps=totals.non_finite_steps,
            norms=totals.means(),
            first_step=totals.first_step,
            step_norms=np.vstack(totals.step_norms),
            first_loss=totals.first_loss if "loss" in logs else math.nan,
            loss=float(np.mean(logs.get("loss", np.nan))),
            **{key: by_name(v, table.names, self.history.layers) for key, v in of_table.items()},
        )
        self._weight_norms, self._measured = weight_norms, None
        self.history.records.append(record)
        self._note_guard()
        self._backup.save("events", {"json": Event.to_json(self.history.events)})
        self._backup.save(f"epoch_{epoch}", vars(record))
        logs["grad_min"] = float(np.fmin.reduce(record.norms))
        logs["grad_max"] = float(np.fmax.reduce(record.norms))
        if self._writer:
            for row in tables.spread(len(record.norms), _TENSORBOARD_LAYERS):
                tag = f"gradient_norm/{self.history.layers[row]}"
                self._writer.add_scalar(tag, record.norms[row], epoch)
            self._writer.flush()
        if self.verbose and not self._stays_silent:
            self._speak()

    def _speak(self) -> None:
        def alarming(findings: list[Finding]) -> list[Finding]:
            return [f for f in findings if f.kind in ("vanishing", "exploding") and f.layers]

        # The model is measured only if its gradients would be alarming in one that has stalled.
        if not alarming(from_history.gradient_findings(self._judged, self._setting, "stalls")[0]):
            return
        report = self.report()
        self._stays_silent = bool(report.learned)
        for finding in alarming(report.findings)[:1]:
            self._stays_silent = True
            what = tables.printable(f"gradients are {finding.kind} in {some_names(finding.layers)}")
            print(f"GradientMonitor: {what}. See monitor.report() or kv.diagnose(model, x, y).")

    def report(self) -> Report:
        """Judge the gradients seen so far by the rules of `kv.diagnose`.

        The first call runs the model on a few of its training batches, to see whether it has
        learned more than a constant prediction.
        """
        self.history.require_data()
        measured = self._measure()
        return from_history.report(
            self._judged,
            self._setting,
            measured.standing,
            measured.heads,
            self._graph,
            self._signals,
        )

    @property
    def _judged(self) -> GradientHistory:
        """A layer that has been frozen gets no gradient, which is no fault."""
        is_whole = self._trained in ([], self.history.layers)
        return self.history if is_whole else self.history.for_layers(self._trained)

    def _measure(self) -> Measured:
        if self._measured is None and self._running:
            self._measured, self._last_weights = self._running.measure(self._last_weights), None
            with self._running.contained(self, "report"):
                self._graph = describing.written(self._running.synced_model())
        return self._measured or Measured(Standing(obstacle="the model is not at hand"), [])

    def on_train_end(self, logs: dict | None = None) -> None:
        self._close_writer()
        self._outputs = None
        if self.needs_batches and self._measured is None:
            if sum(math.prod(weight.shape) for weight in self.model.weights) > _KEPT_WEIGHTS:
                self._measure()
            else:
                self._last_weights = Snapshot.take(self.model)

    def finish(self) -> None:
        self._note_guard()

    def on_interrupt(self) -> None:
        self.on_train_end()

    def __getstate__(self) -> dict[str, Any]:
        if self.history.records:
            self._measure()
        return {**super().__getstate__(), "_writer": None, "_last_weights": None, "_outputs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A monitor that an earlier release pickled lacks some attributes.
        self.__dict__ = {**vars(GradientMonitor()), **state}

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
        shown, caption = tables.shown_layers(norms)
        notes = [caption]
        if np.isnan(norms).any():
            notes.append("A dash marks a layer that no finite gradient reached.")
        if history.non_finite_steps.any():
            notes.append(f"{history.non_finite_steps.sum()} steps had non-finite gradients.")
        rows = [[column[row] for column in columns] for row in shown]
        print(tables.as_text(header, rows, "\n".join(filter(None, notes))))


def _setting_of(model: keras.Model, table: LayerTable) -> from_history.Setting:
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return from_history.Setting(
        all(_metrics.loss_name(loss).endswith("crossentropy") for loss in losses),
        model.optimizer is None or _optimizers.is_adaptive(model.optimizer),
        _optimizers.scales_loss(model.optimizer),
        table.has_kernel(),
    )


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

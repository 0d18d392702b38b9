"""`diagnose`: take the measurements in order, and put the findings in order."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_vanish import _checks, _cloning, _data, _optimizers, _progress, _seeds
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish._progress import Progress
from keras_vanish.diagnosis import flow_rules, heads, rate_rule, readings, scale_rules, trial
from keras_vanish.diagnosis.evidence import Evidence
from keras_vanish.diagnosis.probe import Probe
from keras_vanish.diagnosis.report import Finding, Report, some_names

_LOOK_ROWS, _LOOK_VALUES = 128, 2**20
# A larger model is tried on smaller batches.
_MAX_STEP_SECONDS = 3.0


def diagnose(model: keras.Model, x: Any, y: Any = None, batch_size: int | None = None) -> Report:
    """Say why a compiled model will not learn, before you train it. The model is not changed.

    It draws at most 4,096 rows, measures every layer's output and gradient, and trains copies of
    the weights for up to 300 steps to see which symptoms matter.

    Args:
        model: A compiled Keras model, fresh or trained.
        x: Inputs, or a dataset of batches, in any form that `fit` takes.
        y: Targets, unless `x` is a dataset or the model needs none.
        batch_size: The one you train with. The default is 32, or the dataset's own.

    Returns:
        A `Report`. Its `findings` are empty for a healthy model, else the root cause is first.
    """
    _checks.model(model, compiled=True)
    with _seeds.preserved_random_state():
        return Examination(model, draw_sample(model, x, y, batch_size)).report


def draw_sample(model: keras.Model, x: Any, y: Any, batch_size: int | None) -> _data.Sample:
    sample = _data.sample(model, x, y, batch_size)
    own_step = type(model).train_step is not keras.Model.train_step
    own_loss = type(model).compute_loss is not keras.Model.compute_loss
    if sample.data[1] is None and model.loss is not None and not (own_step or own_loss):
        raise _checks.refusal("y", "given for a model with a loss", y, "Pass the targets as `y`.")
    return sample


class Examination:
    """One model, measured and judged. `repair` reads the parts; users get `report`."""

    def __init__(self, model: keras.Model, sample: _data.Sample, good_enough: float = 0.8) -> None:
        self.notes: list[str] = []
        if not model.built and type(model).call is not keras.Model.call:
            model = _cloning.built_copy(model, to_tensors(sample.take(slice(2))[0]))
            self.notes.append("The model has no weights yet, so a copy was built and measured.")
        self.model, self.probe = model, Probe(model, sample)
        self.heads: list[heads.Head] = []
        self.head_fixes: dict[int, heads.HeadFix] = {}
        self.trial: trial.Trial | None = None
        self.better: trial.Trial | None = None
        self._good_enough = good_enough
        table = self.probe.table
        self.evidence = Evidence(
            table.names,
            np.full(len(table.names), np.nan),
            table.weight_norms(),
            np.nan,
            "unknown",
            _optimizers.is_adaptive(model.optimizer),
            has_kernel=readings.has_kernel(table),
        )
        self.broken_weights = self._non_finite_weights()
        self.has_look = False
        self.look_rows = self._rows_to_look_at()
        self._conclude(self.broken_weights or self._measure())

    def _conclude(self, findings: list[Finding]) -> None:
        notes = list(self.notes)
        if self.trial and self.trial.steps > 1 and not self.trial.blew_up:
            notes.append(
                f"In {self.trial.steps} trial steps on {self.probe.sample.rows:,} rows, training "
                f"removed {max(self.trial.skill, 0):.0%} of the loss of a constant prediction."
            )
        learned = _progress.verdict(tried.skill, tried.progress) if (tried := self.trial) else None
        layers, measurements = self.evidence.layers, self.evidence.measurements()
        self.report = Report(findings, layers, measurements, notes, learned)

    def adopt(self, trainer: trial.Trainer, tried: trial.Trial) -> None:
        """Judge again after the model was compiled with the optimizer of another trial."""
        self.trainer, self.trial, self.better = trainer, tried, None
        self.evidence.adaptive = _optimizers.is_adaptive(self.model.optimizer)
        self._conclude(self._judge(tried, retry=False))

    def _non_finite_weights(self) -> list[Finding]:
        broken = [
            part.name
            for part in self.probe.parts
            if not all(np.isfinite(weight.numpy()).all() for weight in part.weights)
        ]
        evidence = "These layers hold NaN or infinite weights, from a run that diverged."
        remedy = "model = keras.models.clone_model(model)  # fresh weights; then lower the rate"
        return (
            [Finding("non_finite", broken, evidence, remedy), *self._bad_data()] if broken else []
        )

    def _bad_data(self) -> list[Finding]:
        return [
            Finding(
                "non_finite",
                [],
                f"`{name}` holds NaN or infinite values, and one is enough to ruin every weight.",
                f"{name} = np.nan_to_num({name})  # better: impute them, or drop those rows",
            )
            for name in self.probe.sample.non_finite
        ]

    def _measure(self) -> list[Finding]:
        if not self._look():
            return self._bad_data()
        if not self.probe.trainable:
            evidence = "The model has no trainable weights, so `fit` changes nothing."
            return [Finding("disconnected", [], evidence, "model.trainable = True  # then compile")]
        # A wrong output layer makes the loss, and so all that follows from it, meaningless.
        mismatches = self._mismatches(learns=True)
        if mismatches and any(fix.units or fix.loss for fix in self.head_fixes.values()):
            return [*self._bad_data(), *mismatches, *self._scale_findings("unknown")]
        failure = self._try_training(
            1 if mismatches else trial.affordable_steps(self.probe, self.look)
        )
        # Some models handle missing values themselves.
        if self.probe.sample.non_finite and (self.trial is None or self.trial.blew_up):
            return [*self._bad_data(), *mismatches]
        if self.trial and not mismatches:
            return self._judge(self.trial)
        return [*(mismatches or failure), *self._scale_findings("unknown")]

    def _rows_to_look_at(self) -> int:
        sample = self.probe.sample
        rows = _data.fixed_batch_size(self.model) or min(
            _LOOK_ROWS, max(8, _LOOK_VALUES // sample.width)
        )
        return min(rows, sample.rows)

    def _look(self) -> bool:
        probe, sample = self.probe, self.probe.sample
        try:
            self.look = probe.look(self.look_rows)
        except NotImplementedError:
            self._cannot_follow("The model has no `call`")
            return False
        except Exception as error:
            shapes = _data.map_leaves(lambda array: f"shape {array.shape[1:]}", sample.data[0])
            raise _checks.refusal("x", "data that the model accepts", shapes, str(error)) from error
        affordable = max(8, int(_MAX_STEP_SECONDS / (trial.seconds_per_sample(self.look) + 1e-9)))
        probe.sample = replace(
            sample,
            batch_size=_data.fixed_batch_size(self.model) or min(sample.batch_size, affordable),
        )
        self.has_look, self.heads = True, readings.heads(probe, self.look)
        self.evidence.signals = readings.signals(probe, self.look)
        self.input_scales = readings.input_scales(probe, self.look)
        self.evidence.input_size = max((s.peak for s in self.input_scales[0].values()), default=1.0)
        unseen = [p.name for p in probe.parts if p.weights and p.name not in self.look.visits]
        if unseen:
            self.notes.append(
                f"Only gradients, not outputs, were measured for {some_names(unseen)}."
            )
        if any(head.family == "other" for head in self.heads):
            self.notes.append("The output layer was not checked against this kind of loss.")
        if type(self.model).train_step is not keras.Model.train_step:
            self.notes.append("The custom `train_step` was not run; the compiled loss stood in.")
        return True

    def _cannot_follow(self, why: str) -> None:
        self.notes.append(
            f"{why}, so its gradients could not be inspected. Train it with "
            "kv.callbacks.GradientMonitor() and call the monitor's report()."
        )

    def _mismatches(self, learns: bool) -> list[Finding]:
        findings = []
        for head in self.heads:
            if found := heads.mismatch(head, learns):
                findings.append(found[0])
                if found[1]:
                    self.head_fixes[head.index] = found[1]
        return findings

    def _scale_findings(self, progress: Progress) -> list[Finding]:
        findings = [scale_rules.input_scale(*self.input_scales, progress)]
        findings += [scale_rules.target_scale(head, progress) for head in self.heads]
        return sorted(filter(None, findings), key=lambda f: -f.values["decades_off"])

    def _try_training(self, steps: int) -> list[Finding]:
        """Run the trial. A loss that cannot be computed is a finding."""
        probe, optimizer = self.probe, self.model.optimizer
        try:
            probe.prepare_loss(self.look, self.heads)
            to_numpy(
                probe.gradients(
                    probe.weights, probe.state, to_tensors(next(probe.sample.batches()))
                )[0]
            )
        except Exception as error:
            if self.model.loss is None or type(self.model).train_step is not keras.Model.train_step:
                self._cannot_follow("The model's loss could not be computed outside `train_step`")
                return []
            evidence = f"The loss cannot be computed from these outputs and targets: {error}"
            remedy = "Dense(y.shape[-1])  # the output and the targets must agree in shape"
            return [
                Finding("output_mismatch", [head.name for head in self.heads], evidence, remedy)
            ]
        first_rate, rate = _optimizers.rates(optimizer)
        self.steps, self.trainer = steps, trial.Trainer(probe, optimizer)
        self.trial = self.trainer.run(rate, steps, first_rate < rate / 2, self._good_enough)
        self.evidence.gradient_norms = self.trial.first_norms
        self.evidence.loss = self.trial.first_loss
        return []

    def _judge(self, tried: trial.Trial, retry: bool = True) -> list[Finding]:
        evidence, optimizer = self.evidence, _optimizers.core(self.model.optimizer)
        usual = _optimizers.usual_rate(optimizer)
        starts_finite = np.isfinite(tried.first_loss) and np.isfinite(tried.first_norms).all()
        if starts_finite and retry:
            self.better = rate_rule.retry(tried, usual, lambda r: self.trainer.run(r, self.steps))
        # An odd rate that alone explains the failure clears the other suspects. An ordinary
        # rate that fails is itself a symptom of them.
        is_odd = not 1 / 15 <= tried.rate / usual <= 4
        judged = self.better if self.better and is_odd else tried
        evidence.progress = judged.progress
        learns = judged.progress == "learns"
        evidence.unreached = np.flatnonzero(~(tried.reached | judged.reached)).tolist()
        if tried.steps > 1 or not tried.blew_up:
            evidence.symmetric = readings.symmetric_rows(self.probe, judged.weights, learns)
        findings = [
            *self._mismatches(learns),
            *self._scale_findings(judged.progress),
            *flow_rules.judge(evidence),
        ]
        if retry and not (findings or self.better):
            self.better = rate_rule.retry_faster(tried, lambda r: self.trainer.run(r, self.steps))
        if rate := rate_rule.judge(tried, self.better, usual, type(optimizer).__name__):
            findings.append(rate)
        if not starts_finite or (tried.blew_up and not findings):
            findings = self._with_non_finite_loss(findings, tried)
        return findings

    def _with_non_finite_loss(self, findings: list[Finding], tried: trial.Trial) -> list[Finding]:
        causes = [f for f in findings if f.kind in ("exploding", "input_scale", "target_scale")]
        first = [s.name for s in self.evidence.signals if not np.isfinite(s.rms)][:1]
        where = "The output of this layer" if first else "The loss or its gradient"
        finding = Finding(
            "non_finite",
            first,
            f"{where} is NaN or infinite at step {tried.steps}, though the data is finite.",
            "keras.ops.log(x + 1e-7)  # guard each log, square root and division",
        )
        return [*causes, finding]

"""Build up the `Evidence` about a model, from the cheapest measurements to the dearest."""

from dataclasses import replace

import keras
import numpy as np

from keras_vanish import _backend, _checks, _data, _progress
from keras_vanish._backend.keras_internals import has_own
from keras_vanish._data import Job, to_tensors
from keras_vanish._evidence import Data, Evidence, Trial
from keras_vanish._graph import cloning
from keras_vanish._measure import describing, readings, schedule, trial
from keras_vanish._measure.lab import Lab
from keras_vanish._measure.probe import Probe
from keras_vanish._measure.scorer import LossError

# The rows and the input values that the look at every layer takes, and the fewest rows.
LOOK_ROWS, LOOK_VALUES, _FEWEST_ROWS = 128, 2**20, 8
# A trained model that loses this much merit has been harmed, however short the trial.
_HARMED = 0.25


def built(model: keras.Model, job: Job) -> tuple[keras.Model, tuple[str, ...]]:
    """Return the model, or a built copy of one that has no weights yet, and a note that says so."""
    if model.built or not has_own(model, "call"):
        return model, ()
    copy = cloning.built_copy(model, to_tensors(job.sample.take(slice(2))[0]))
    return copy, ("The model has no weights yet, so a copy was built and measured.",)


def look_rows(model: keras.Model, sample: _data.Sample) -> int:
    rows = min(LOOK_ROWS, max(_FEWEST_ROWS, LOOK_VALUES // sample.width))
    return min(_data.fixed_batch_size(model) or rows, sample.rows)


def look(model: keras.Model, job: Job) -> tuple[Evidence, Lab | None]:
    """Measure all that needs no gradient. There is no lab for a model that cannot be run."""
    probe, sample = Probe(model), job.sample
    table, text = probe.table, readings.text_labels(sample)
    evidence = Evidence(
        table.names,
        np.full(len(table.names), np.nan),
        table.weight_norms(),
        has_kernel=table.has_kernel(),
        broken_weights=readings.broken_weights(probe),
        data=Data(sample.batch_size, sample.non_finite, sample.is_partial, sample.is_ordered, text),
    )
    if evidence.broken_weights or text or not has_own(model, "call"):
        return replace(evidence, graph=tuple(describing.written(model))), None
    start, rows = probe.values(), look_rows(model, sample)
    # An ordered sample may begin with one class alone.
    index = (
        np.random.default_rng(0).permutation(sample.rows)[:rows]
        if sample.is_ordered
        else slice(rows)
    )
    x = sample.take(index)[0]
    try:
        with _backend.preserved_buffers(model):
            seen = probe.look(*start, x)
    except Exception as error:
        if has_own(model, "train_step"):
            return evidence, None
        shapes = _data.map_leaves(lambda array: f"shape {array.shape[1:]}", x)
        raise _checks.refusal("x", "data that the model accepts", shapes, str(error)) from error
    graph = describing.graph(probe, seen)
    is_trained = any(layer.is_trained for layer in graph)
    lab = Lab(probe, start, seen, job, readings.heads(probe, seen, job), is_trained)
    evidence = replace(
        evidence,
        graph=graph,
        signals=readings.signals(probe, seen),
        heads=lab.heads,
        inputs=readings.inputs(probe, seen, job),
        arrivals=readings.arrivals(seen),
        budget=lab.budget,
    )
    return evidence, lab


def first_step(evidence: Evidence, lab: Lab) -> Evidence:
    evidence = replace(evidence, optimizer=schedule.describe(lab.trainer, lab.rates))
    try:
        lab.first_score()
        carry, by_step = lab.first_step(), lab.through_time()
    except LossError as error:
        return replace(evidence, loss_error=str(error).strip())
    except Exception as error:  # `fit` may take what a copy cannot, so this is no finding.
        return replace(evidence, obstacle=f"{type(error).__name__}: {str(error).strip()}")
    probe, yardstick = lab.probe, lab.course().held_out.yardstick
    return replace(
        evidence,
        loss=float(carry.loss),
        through_time=by_step,
        constant=yardstick.constant if yardstick else np.nan,
        gradient_norms=probe.norms(carry.grads),
        kernel_gradient_norms=probe.norms(carry.grads, only_kernels=True),
        kernel_norms=probe.table.weight_norms(only_kernels=True),
        autopsy=None if trial.is_finite(carry) else lab.autopsy(*lab.start, 1),
    )


def _stage(evidence: Evidence, tried: Trial) -> _progress.Progress:
    """Grade the training itself, which works also in a model that only learns rows by heart."""
    merit = max(tried.merit, tried.fit.merit if tried.fit else -np.inf)
    is_trained = _progress.stage(tried.first.merit, is_trained=True, had_time=False) == "learns"
    is_harmed = tried.blew_up or (is_trained and merit < tried.first.merit - _HARMED)
    had_time = is_harmed or tried.steps >= _progress.TO_TELL_A_STALL or evidence.budget.is_whole
    return _progress.stage(merit, is_trained=is_trained and not is_harmed, had_time=had_time)


def with_trial(evidence: Evidence, lab: Lab, run: trial.Run) -> Evidence:
    tried, carry = run.trial, run.carry
    progress, autopsy = _stage(evidence, tried), evidence.autopsy
    if tried.blew_up and not autopsy:
        autopsy = lab.autopsy(carry.weights, carry.state, tried.steps)
    if tried.blew_up and tried.steps == 1:
        return replace(evidence, trial=tried, progress=progress)
    return replace(
        evidence,
        trial=tried,
        progress=progress,
        autopsy=autopsy,
        unreached=tuple(np.flatnonzero(~run.reached).tolist()),
        symmetric=readings.symmetric_rows(
            lab.probe, lab.start[0], carry.weights, progress == "learns"
        ),
    )


def second_opinions(evidence: Evidence, lab: Lab, wants_reference: bool) -> Evidence:
    """Add what only a model in trouble needs."""
    has_attention = any(layer.family == "attention" for layer in evidence.graph)
    return replace(
        evidence,
        ignores_order=has_attention and lab.ignores_order(),
        reference=lab.reference() if wants_reference else None,
    )

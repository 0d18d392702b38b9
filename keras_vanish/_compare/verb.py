"""`compare` itself: check the arguments, and run each variant at each seed."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras

from keras_vanish import _checks, _seeds
from keras_vanish._backend import keras_version
from keras_vanish._compare import run
from keras_vanish._compare.reuse import Host
from keras_vanish._compare.variants import Variants
from keras_vanish._show import tables
from keras_vanish.comparison import Comparison


def compare(
    variants: Mapping[str, Callable[[], keras.Model]],
    x: Any,
    y: Any = None,
    epochs: int = 10,
    seeds: int | Sequence[int] = 3,
    monitor: str | None = None,
    mode: str = "auto",
    verbose: int = 1,
    **fit_arguments: Any,
) -> Comparison:
    """Train each variant at each seed, and tabulate the results.

    At one seed, weights of the same shape and initializer start equal in all variants, and all
    variants see the same batches. A run that diverges is counted in the table. Ctrl-C returns
    the finished runs. So does an error, once there are some; it is then in the result's `errors`.

    Args:
        variants: For each name, a function that returns a new compiled model. Only frozen
            layers may be shared between calls.
        x, y: Training data, as for `fit`. It is read many times, so not a generator.
        epochs: The length of each run.
        seeds: How many seeds, or a list of them.
        monitor: The metric to compare. The default is the first compiled metric, else the
            loss, on the validation data if there is any.
        mode: "min", "max", or "auto" for a loss or a metric that says which is better.
        verbose: 1 shows a progress bar; 0 is silent.
        **fit_arguments: Passed to `fit`, such as `validation_split` or `batch_size`.
    """
    from rich.progress import Progress, TextColumn

    epochs = _checks.integer("epochs", epochs, 10)
    if isinstance(seeds, list | tuple | range) and len(seeds):
        seed_list = [_checks.integer("seeds", seed, 0, low=0, high=2**32 - 1) for seed in seeds]
    else:
        seed_list = list(range(_checks.integer("seeds", seeds, 3)))
    if not isinstance(monitor, str | None):
        raise _checks.refusal("monitor", "a metric's name or None", monitor, "Try 'val_loss'.")
    _checks.choice("mode", mode, ("auto", "min", "max"))
    if x is None or isinstance(x, Iterator):
        raise _checks.refusal(
            "x", "data that can be read many times", x, "Use a dataset or arrays."
        )

    verbose = _checks.choice("verbose", verbose, (1, 0))
    job = run.Job(x, y, epochs, _validating_at_the_end(fit_arguments, epochs))

    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    with _seeds.preserved_random_state(), Progress(*columns, disable=not verbose) as bar:
        made, score, hosts = Variants(variants, x, y), run.Score(monitor, mode, job), {}
        # Every variant is tried out first, so that a mistake in the last costs no training.
        for name in variants:
            spare, reference = (made.make(name, seed_list[0]) for _ in range(2))
            keras_version.require(spare, "compare")
            score.check(spare)
            hosts[name] = Host(spare, reference, len(seed_list))
        jobs = [(seed, name) for seed in seed_list for name in variants]
        task, result = bar.add_task("", total=len(jobs) * epochs), Comparison(monitor or "")
        for done, (seed, name) in enumerate(jobs):
            if name in result.errors:
                continue
            label = tables.printable(f"{name}, seed {seed}")
            bar.update(task, description=label, completed=done * epochs)
            make, advance = partial(made.make_for_run, name, seed), partial(bar.advance, task)
            try:
                with hosts[name].standing_in(make) as (model, recorder):
                    finished = run.train(model, seed, job, score, recorder, advance)
                result.runs.setdefault(name, []).append(finished)
            except KeyboardInterrupt:
                result.interrupted = True
                break
            except Exception as error:
                if not result.runs:
                    raise
                result.errors[name] = error
                message = f"Variant {name!r} failed at seed {seed}, and is left there: {error!r}"
                warnings.warn(message, stacklevel=2)
        else:
            bar.update(task, completed=len(jobs) * epochs)
        made.rewind()
    result.monitor, result.higher_is_better = score.name, score.sign < 0
    return result


def _validating_at_the_end(options: dict[str, Any], epochs: int) -> dict[str, Any]:
    """Scores are those of the last epoch, so `validation_freq` must not skip it."""
    every = options.get("validation_freq", 1)
    if not isinstance(every, list):
        every = list(range(0, epochs, _checks.integer("validation_freq", every, 2)))
    return {**options, "validation_freq": [*every, epochs]}

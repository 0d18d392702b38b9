"""Is the learning rate far off? It is if another rate does much better from the same start."""

from collections.abc import Callable

from keras_vanish.diagnosis.report import Finding
from keras_vanish.diagnosis.trial import ENOUGH_STEPS, Trial

_MUCH_BETTER = 0.2
# Where no trial can tell, a rate this far from the usual one is a finding by itself.
_ABSURDLY_HIGH, _ABSURDLY_LOW = 90, 1 / 2000


def retry(trial: Trial, usual: float, run: Callable[[float], Trial]) -> Trial | None:
    """Return a trial at a better rate, if the model's own is suspect and one is found."""
    ratio = trial.rate / usual
    if trial.skill >= 0.8 or (trial.steps < ENOUGH_STEPS and not trial.blew_up):
        return None
    if ratio > 4:
        # Plain SGD often needs more than its default, so a large rate is cut in two stages.
        candidates = [usual] if ratio < 50 else [usual, 10 * usual]
    elif ratio < 1 / 15 and trial.skill < 0.25:
        candidates = [usual]
    elif trial.skill < -0.5:
        candidates = [trial.rate / 30]
    else:
        return None
    best = trial
    for rate in candidates:
        if best is trial or best.progress != "learns":
            best = max(best, run(rate), key=lambda tried: tried.skill)
    return best if best.skill >= max(trial.skill, 0) + _MUCH_BETTER else None


def retry_faster(trial: Trial, run: Callable[[float], Trial]) -> Trial | None:
    """For a model that does not move at all, and shows no other fault: try a much higher rate."""
    if trial.progress != "stalls" or not -0.1 < trial.skill < 0.05:
        return None
    other = run(30 * trial.rate)
    return other if other.skill > 2 * _MUCH_BETTER else None


def judge(trial: Trial, better: Trial | None, usual: float, optimizer: str) -> Finding | None:
    ratio = trial.rate / usual
    if better:
        own = "the loss turns NaN" if trial.blew_up else f"it removes {max(trial.skill, 0):.0%}"
        evidence = (
            f"At a rate of {better.rate:.3g}, a short trial removes {better.skill:.0%} of a "
            f"constant prediction's loss. At {trial.rate:.3g}, {own}."
        )
    elif trial.progress in ("stalls", "unknown") and not _ABSURDLY_LOW < ratio < _ABSURDLY_HIGH:
        evidence = f"The rate is {trial.rate:.3g}, where about {usual:g} is usual for {optimizer}."
    else:
        return None
    rate = better.rate if better else usual
    direction = "high" if trial.rate > rate else "low"
    return Finding(
        "learning_rate",
        [],
        f"The learning rate is far too {direction}. {evidence}",
        f"keras.optimizers.{optimizer}(learning_rate={rate:.3g})",
        {"learning_rate": trial.rate, "suggested": rate},
    )

"""Argument checks. Every error names the argument, the rule, the value and the remedy."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np


class Refusal(ValueError):
    """An error in what the user asked for, as opposed to one in our own work."""


def refusal(name: str, rule: str, value: Any, remedy: str) -> ValueError:
    """Return the error for an argument that breaks a rule."""
    shown = repr(value)
    if len(shown) > 200:
        shown = shown[:200] + "..."
    return Refusal(f"`{name}` must be {rule}. Received: {name}={shown}. {remedy}")


def integer(name: str, value: Any, example: int, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        valid = False
    else:
        valid = low <= int(value) <= high
    if not valid:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise refusal(name, f"an integer {span}", value, f"Try {name}={example}.")
    return int(value)


def number(
    name: str, value: Any, example: float, low: float = 0.0, below: float = math.inf
) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and math.isfinite(value) and low <= value < below):
        rule = "a finite number" + (f" of at least {low:g}" if low > -math.inf else "")
        rule += f" and below {below:g}" if below < math.inf else ""
        raise refusal(name, rule, value, f"Try {name}={example}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refusal(name, "True or False", value, f"Try {name}=True.")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[Any]) -> Any:
    if not isinstance(value, str | numbers.Integral | None) or value not in options:
        rule = "one of " + ", ".join(map(repr, options))
        raise refusal(name, rule, value, f"Try {name}={options[0]!r}.")
    return value


def seed(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise refusal("seed", "an integer or None", value, "Try seed=0.")
    return int(value)


def keras_object(name: str, value: Any, module: Any, example: str) -> Any:
    """Resolve a name, config or object through `module.get`, as Keras layers do."""
    rule = f"a name or an object that `{module.__name__}.get` accepts"
    try:
        found = module.get(value)
    except (ValueError, TypeError):
        found = None
    if found is None:
        raise refusal(name, rule, value, f"Try {name}={example!r}.")
    return found


def model(value: Any, compiled: bool) -> None:
    if not isinstance(value, keras.Model):
        raise refusal("model", "a `keras.Model`", value, "Pass the model that you call `fit` on.")
    if compiled and getattr(value, "optimizer", None) is None:
        raise refusal("model", "compiled", value, "Call `model.compile(optimizer, loss)` first.")

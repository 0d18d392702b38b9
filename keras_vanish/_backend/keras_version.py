"""Tell, before any step, whether this Keras has the undocumented names that we use."""

import keras

from keras_vanish._backend import keras_internals

# CI runs on the first and the last of these.
_WORKING_VERSIONS = ">=3.12,<3.17"
# By the kind of object that has them. tests/test_keras_internals.py sees that none is left out.
NAMES = {
    "model": (
        "_build_shapes_dict", "_flatten_layers", "_get_call_context", "_initial_epoch", "_metrics",
        "_non_trainable_variables", "_trainable_variables",
    ),
    "compiled model": ("_compile_config", "_compile_loss"),
    "JAX model": ("_get_state_sharding_spec", "_make_function"),
    "functional model": ("_nodes_by_depth", "_run_through_graph"),
    "loss": ("_user_loss", "_user_loss_weights"),
    "optimizer": (
        "_backend_update_step", "_get_current_learning_rate", "_learning_rate",
        "_trainable_variables", "_var_key",
    ),
    "variable": ("_constraint", "_path", "_value"),
}  # fmt: skip


def missing_names(model: keras.Model) -> list[str]:
    owners = {
        "model": model,
        "compiled model": model if model.compiled else None,
        "JAX model": model if keras.backend.backend() == "jax" else None,
        "functional model": model if keras_internals.is_functional(model) else None,
        "loss": getattr(model, "_compile_loss", None),
        "optimizer": getattr(model, "optimizer", None),
    }
    missing = [name for kind, owner in owners.items() for name in lacking(kind, owner)]
    return missing or lacking("variable", next(iter(model.weights), None))


def lacking(kind: str, owner: object) -> list[str]:
    return [name for name in NAMES[kind] if owner is not None and not hasattr(owner, name)]


def require(model: keras.Model, feature: str) -> None:
    if missing := missing_names(model):
        raise unsupported(feature, missing)


def unsupported(feature: str, missing: list[str]) -> RuntimeError:
    return RuntimeError(
        f"{feature} does not work with Keras {keras.__version__}, which lacks the internal names "
        f"{', '.join(dict.fromkeys(missing))}. Upgrade keras-vanish, or run "
        f'`pip install "keras{_WORKING_VERSIONS}"`.'
    )

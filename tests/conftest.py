import keras
import matplotlib.pyplot
import pytest

matplotlib.use("Agg")
_IS_OLD_TORCH = keras.backend.backend() == "torch" and keras.__version__.startswith("3.12")


def pytest_runtest_call(item):
    settings = getattr(item, "callspec", None) and item.callspec.params.get("options")
    if _IS_OLD_TORCH and "steps_per_execution" in (settings or {}):
        pytest.skip("this Keras refuses steps_per_execution on torch")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    matplotlib.pyplot.close("all")

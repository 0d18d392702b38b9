"""Give every run at one seed the same batches, from data that remembers earlier passes."""

import copy
import random
import warnings
from typing import Any

import keras
import numpy as np

# What a PyDataset may shuffle in place, or draw from.
_CHANGEABLE = (list, np.ndarray, np.random.Generator, np.random.RandomState, random.Random)


def fresh(data: Any, seed: int) -> Any:
    """Return `data` as it was before any run. The user's own object is not advanced."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(data).__mro__}
    if "tensorflow.DatasetV2" in kinds:
        return _fresh_pipeline(data, seed)
    if "torch.DataLoader" in kinds:
        from keras_vanish._backend import torch_data

        return torch_data.reseeded(data, seed)
    if isinstance(data, keras.utils.PyDataset):
        twin = copy.copy(data)
        for name, value in vars(data).items():
            if isinstance(value, _CHANGEABLE) and not isinstance(value, np.memmap):
                vars(twin)[name] = copy.copy(value) if np.iterable(value) else copy.deepcopy(value)
        return twin
    return data


def _fresh_pipeline(dataset: Any, seed: int) -> Any:
    from keras_vanish._backend import tf_data

    try:
        return tf_data.reseeded(dataset, seed)
    except Exception as error:  # TensorFlow cannot copy every pipeline, nor one above 2 GB.
        warnings.warn(
            f"The dataset could not be copied ({type(error).__name__}), so if it shuffles, the "
            "variants see their batches in different orders.",
            stacklevel=2,
        )
        return dataset

"""Copy a torch `DataLoader` so that its order starts from a seed. Any backend may use one."""

import copy

import torch


def reseeded(loader: torch.utils.data.DataLoader, seed: int) -> torch.utils.data.DataLoader:
    """Give the copy a generator of its own, which a model's dropout cannot advance."""
    # Neither the data nor the workers of an earlier pass are copied.
    shared = {id(loader.dataset): loader.dataset, id(loader._iterator): None}
    twin = copy.deepcopy(loader, shared)
    twin.generator = torch.Generator().manual_seed(seed)
    for sampler in (twin.sampler, getattr(twin.batch_sampler, "sampler", None)):
        if sampler is not None and hasattr(sampler, "generator"):
            sampler.generator = twin.generator
    return twin

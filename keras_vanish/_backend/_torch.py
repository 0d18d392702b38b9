"""The torch backend. `_jax` documents these functions."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import keras
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from keras_vanish._backend import keras_internals, norm_blocks, stateful
from keras_vanish._backend.patching import replaced

compiled = compiled_loops = compiled_once = stateful.eager
cond = keras.ops.cond
mask_dtype = stateful.mask_dtype
one_device = outside_graphs = nullcontext
Savepoint = None
observed_updates = partial(stateful.observed_updates, lambda holds, act: act() if holds else None)
stateless_update = torch.no_grad()(stateful.stateless_update)


@cache
def _device() -> torch.device:
    return keras.ops.zeros(()).device


def on_cpu() -> bool:
    return _device().type == "cpu"


def preserved_generator() -> AbstractContextManager:
    if on_cpu():
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([_device()], device_type=_device().type)


def _wrapped_modules(model: keras.Model) -> list[torch.nn.Module]:
    # `model.modules()` would miss layers that a model holds in a list.
    inside = keras_internals.all_layers(model)
    wrappers = (layer for layer in inside if isinstance(layer, keras.layers.TorchModuleWrapper))
    return [module for wrapper in wrappers for module in wrapper.module.modules()]


def _buffers(model: keras.Model) -> list:
    return [buffer for module in _wrapped_modules(model) for buffer in module.buffers(False)]


@contextmanager
def preserved_buffers(model: keras.Model) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for buffer in _buffers(model)]
    modes = [(module, module.training) for module in _wrapped_modules(model)]
    try:
        with torch.no_grad():
            yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)
        for module, mode in modes:
            module.training = mode


def host_view(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Cell:
    def __init__(self, value: np.ndarray) -> None:
        self.set(value)

    def set(self, value: np.ndarray) -> None:
        self.value = keras.ops.convert_to_tensor(value.copy(), str(value.dtype))

    def get(self) -> np.ndarray:
        return self.value.cpu().numpy().copy()

    def write(self, value: Any) -> None:
        self.value = value.detach()

    def push(self, row: Any, count: "Cell") -> None:
        self.value[count.value % len(self.value)] = row.to(self.value.device)
        count.value += 1


class Transaction(stateful.Transaction):
    def __init__(self, model: keras.Model, arguments: tuple, on_assignment: Callable) -> None:
        super().__init__(model, arguments, on_assignment)
        # A torch module changes its statistics unseen.
        self.keep(_buffers(model))

    def _storage(self, variable: Any) -> Any:
        return keras_internals.stored_value(variable).detach()

    def _copy(self, variable: Any) -> Any:
        return self._storage(variable).clone()

    def settle(self, result: Any, is_good: Any) -> Any:
        for variable, old in () if is_good else self._old.values():
            self._storage(variable).copy_(old)
        return result


def replica_mean(tensor: Any) -> Any:
    if not torch.distributed.is_initialized():
        return tensor
    total = tensor.detach().clone()
    torch.distributed.all_reduce(total)
    return total / torch.distributed.get_world_size()


def whole_batch(rows: Any) -> Any:
    # Outside a parallel step, as in `diagnose`, a worker may be alone and would wait for ever.
    parallel = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if parallel is None:
        return rows
    # Unlike `all_gather`, this takes batches of different sizes.
    parts: list[Any] = [None] * parallel.process_group.size()
    torch.distributed.all_gather_object(parts, rows.cpu(), parallel.process_group)
    return torch.cat([part.to(rows.device) for part in parts])


def worker_mean(model: keras.Model, values: np.ndarray) -> np.ndarray:
    return host_view(replica_mean(keras.ops.convert_to_tensor(values)))


def make_train_function(model: keras.Model, step: Callable, cells: Callable) -> Callable:
    twin = keras_internals.train_function_for(model, step)

    def train_function(batches: list) -> Any:
        # Before Keras 3.16 the function looks `train_step` up each time that it is called.
        with replaced(model, "train_step", step):
            return twin(batches)

    return train_function


def tapped(model: keras.Model, arguments: tuple) -> tuple[tuple, list]:
    return arguments, arguments[0]


def batches_in(model: keras.Model, data: list) -> list:
    return data


def replay(model: keras.Model, train_function: Callable, calls: list[list]) -> Any:
    # Validation may have begun, which puts torch's own modules in inference mode.
    was_training = model.training
    model.train()
    for data in calls:
        logs = train_function(data)
    model.train(was_training)
    return logs


class _Buffer(NamedTuple):
    value: torch.Tensor

    def assign(self, value: np.ndarray) -> None:
        self.value.copy_(torch.as_tensor(value))


def buffers(model: keras.Model) -> list:
    return list(map(_Buffer, _buffers(model)))


def undoing_is_slow(model: keras.Model) -> bool:
    return False


# Under `jit_compile=True`, torch would break its graph at every line of this and of `add_noise`.
@torch.compiler.disable
@torch.no_grad()
def group_norms(grads: list, groups: list[np.ndarray], count: int, scale: Any, dtype: str) -> Any:
    if not on_cpu():
        return norm_blocks.rescaled_norms(grads, groups, count, dtype) / scale
    sums, order = norm_blocks.sum_by_block(grads, groups, torch.stack, _sums_of_squares, 2**18)
    totals = np.bincount(order, torch.cat(sums).numpy(), count)
    return torch.from_numpy(np.sqrt(totals) / float(scale)).to(getattr(torch, dtype))


def _sums_of_squares(block: Any, rows: int) -> Any:
    if block.numel() > norm_blocks.LARGE and block.dtype == torch.float32:
        # One long float32 sum would lose digits.
        lines = torch.linalg.vector_norm(block.reshape(rows, -1, block.shape[-1]), dim=2)
        quick = lines.square().sum(1)
        if norm_blocks.is_safe(quick).all():
            return quick.double()
    return torch.linalg.vector_norm(block.reshape(rows, -1), dim=1, dtype=torch.float64) ** 2


@torch.compiler.disable
@torch.no_grad()
def add_noise(grads: list, shapes: list[tuple], stddev: Any, key: Any, step: Any) -> list:
    if torch.distributed.is_initialized():
        torch.distributed.broadcast(key, 0)
    # The CPU generator reads 32 bits of its seed. An odd stride gives every step its own.
    start, stride = np.random.SeedSequence(key.tolist()).generate_state(2).tolist()
    generator = torch.Generator(grads[0].device)
    generator.manual_seed((start + int(step) * (stride | 1)) % 2**32)
    sizes = [math.prod(shape) for shape in shapes]
    noise = torch.empty(sum(sizes), device=grads[0].device)
    noise.normal_(0.0, float(stddev), generator=generator)
    return [
        part.view(shape).to(grad.dtype).add_(grad)
        for grad, shape, part in zip(grads, shapes, noise.split(sizes))
    ]


def apply_layers(step: Callable, x: Any, weights: tuple, recompute: bool, training: Any) -> Any:
    def run(x: Any, *weights: Any) -> Any:
        # Indexing row by row would make a full-size gradient for every layer.
        for row in zip(*(weight.unbind() for weight in weights)):
            x = step(x, *row)
        return x

    if not recompute:
        return run(x, *weights)
    for chunk in zip(*(weight.split(math.isqrt(len(weight))) for weight in weights)):
        x = checkpoint(run, x, *chunk, use_reentrant=False)
    return x


@torch.no_grad()
def layer_outputs(step: Callable, x: Any, weights: tuple) -> Any:
    return torch.stack([x := step(x, *row) for row in zip(*weights)])


def value_and_grad(function: Callable, weights: list) -> tuple[Any, list]:
    weights = [weight.detach().requires_grad_() for weight in weights]
    with torch.enable_grad():
        loss, extras = function(weights)
    if weights and loss.requires_grad:
        grads = torch.autograd.grad(loss, weights, materialize_grads=True)
    else:
        grads = [torch.zeros_like(weight) for weight in weights]
    return keras.tree.map_structure(torch.Tensor.detach, extras), list(grads)


def take_rows(tensor: Any, rows: Any) -> Any:
    return tensor[rows]


@contextmanager
def bound_modules(model: keras.Model, mapping: list[tuple]) -> Iterator[None]:
    modules = _wrapped_modules(model)
    # Inside a scope, a variable's `value` would not be the module's parameter.
    values = {id(variable.value): value for variable, value in mapping} if modules else {}
    with ExitStack() as stack:
        for module in modules:
            bound = {name: values.get(id(p), p) for name, p in module._parameters.items()}
            stack.enter_context(replaced(module, "_parameters", bound))
        yield


def trace_context() -> Any:
    # Tensors made under `torch.vmap` cannot leave it.
    return torch._C._functorch.maybe_current_level()


def gains_from_grouping(model: keras.Model) -> bool:
    return False


def lighten(epoch_iterator: Any) -> None:
    pass


def scope_of(model: keras.Model) -> AbstractContextManager:
    return nullcontext()


def is_chief(model: keras.Model) -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def shared_key(words: list[int]) -> Any:
    # One worker may make an optimizer alone, so `add_noise` shares the key instead.
    return words


def watch_global_randomness(note: Callable[[], None]) -> AbstractContextManager:
    return nullcontext()

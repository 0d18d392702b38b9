"""Swap an attribute of one object for a while, unseen by Keras's attribute tracking."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

_ABSENT = object()


def _restore(target: Any, name: str, previous: Any) -> None:
    if previous is _ABSENT:
        del vars(target)[name]
    else:
        vars(target)[name] = previous


@contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    previous = vars(target).get(name, _ABSENT)
    vars(target)[name] = value
    try:
        yield
    finally:
        _restore(target, name, previous)


class _Chain:
    """A method and the hooks around it.

    Replicas of a TensorFlow strategy are threads that enter and leave in any order, so each
    thread runs only its own hooks and the last to leave restores the method.
    """

    def __init__(self, method: Callable, previous: Any) -> None:
        update_wrapper(self, method, updated=())
        self.method, self.previous = method, previous
        self.hooks: list[tuple[int | None, Callable]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.method
        for thread, hook in self.hooks:
            if thread in (None, threading.get_ident()):
                call = partial(hook, call)
        return call(*args, **kwargs)


@contextmanager
def intercepted(target: Any, name: str, hook: Callable, any_thread: bool = False) -> Iterator[None]:
    """Route this thread's calls of a method through `hook(method, *args, **kwargs)`."""
    chain = vars(target).get(name, _ABSENT)
    if not isinstance(chain, _Chain):
        chain = vars(target)[name] = _Chain(getattr(target, name), chain)
    entry = (None if any_thread else threading.get_ident(), hook)
    chain.hooks.append(entry)
    try:
        yield
    finally:
        chain.hooks.remove(entry)
        if not chain.hooks:
            _restore(target, name, chain.previous)

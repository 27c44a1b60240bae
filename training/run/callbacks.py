"""Users' own classes, named in the config's `callbacks`."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

from open_clap.errors import InputError
from training.plugins import load_plugin

EVENTS = ("on_step", "on_evaluation", "on_save")


class Callbacks:
    """Each class may have any of these methods.

    - `on_step(state, result)`, on every rank, after each step.
    - `on_evaluation(state, metrics)`, on every rank.
    - `on_save(step, path)`, on rank 0 in the writer's thread, once a checkpoint is whole.
    """

    def __init__(self, entries: Sequence[Mapping[str, Any]] = ()) -> None:
        self._listeners: dict[str, list[Callable[..., Any]]] = {event: [] for event in EVENTS}
        for entry in entries:
            self._create(**entry)

    def listen(self, event: str, function: Callable[..., Any]) -> None:
        self._listeners[event].append(function)

    def call(self, event: str, *arguments: Any) -> None:
        for function in self._listeners[event]:
            function(*arguments)

    def _create(self, /, **arguments: Any) -> None:
        kind = load_plugin(name := arguments.pop("class"), "the callback")
        if not (events := [event for event in EVENTS if hasattr(kind, event)]):
            raise InputError(f"the callback {name} has none of the methods {', '.join(EVENTS)}")
        try:
            signature(kind).bind(**arguments)
        except TypeError as error:
            raise InputError(f"the callback {name} cannot be created: {error}") from error
        callback = kind(**arguments)
        for event in events:
            self.listen(event, getattr(callback, event))

"""Call users' own objects, which the `callbacks` setting lists, as a run goes on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from open_clap.errors import InputError
from open_clap.plugins import load_plugin, reference_to, require_arguments

EVENTS = ("on_step", "on_evaluation", "on_save")


class Callbacks:
    """Makes and calls users' callbacks, each of which may have any of these methods.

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
        given = arguments.pop("class")
        name = f"the callback {given if isinstance(given, str) else reference_to(given)}"
        callback = load_plugin(given, "the callback") if isinstance(given, str) else given
        if not (events := [event for event in EVENTS if hasattr(callback, event)]):
            raise InputError(f"{name} has none of the methods {', '.join(EVENTS)}")
        if isinstance(given, str | type):
            require_arguments(callback, name, **arguments)
            callback = callback(**arguments)
        elif arguments:
            raise InputError(f"{name} is made already, and takes no {min(arguments)}")
        for event in events:
            self.listen(event, getattr(callback, event))

"""Put something faster in the place of a module's method."""

from collections.abc import Callable
from typing import Any

from torch import nn


class StandIn:
    """Replaces a method on one module. A wrapping module would change the parameters' names."""

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.replaced: Callable[..., Any] = getattr(module, method)
        vars(module)[method] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the plain method, bound to its own module."""
        return _itself, (self.replaced,)


def _itself(method: Callable[..., Any]) -> Callable[..., Any]:
    return method

"""What all speed-ups share: standing in for a method, and giving up with a warning."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from open_clap.errors import InputError, flag
from open_clap.messages import first_line

log = logging.getLogger(__name__)

# ---- Put something faster in the place of a module's method.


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


# ---- What happens when a speed-up fails on a user's machine.


@dataclass
class Fallback:
    """Handles the failure of one speed-up.

    Each rank decides for itself: going without a speed-up changes none of its collectives.
    """

    setting: str
    required: bool
    """Whether the user asked for it by name."""
    failed: bool = False

    def give_up(self, what: str, error: Exception) -> None:
        """Warn that the run goes on without `what` or, if it is required, raise an `InputError`."""
        # Dynamo wraps the compiler's error in a page of advice.
        cause = getattr(error, "inner_exception", error)
        reason = first_line(cause) or type(cause).__name__
        if self.required and isinstance(error, InputError):
            raise error
        if self.required:
            raise InputError(f"{flag(self.setting)} failed: {reason}") from error
        self.failed = True
        message = f"going on without {what} ({reason}); {flag(f'no_{self.setting}')} skips the try"
        log.warning("%s", message, extra={"any_rank": True})

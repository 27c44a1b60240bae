"""Build a model without drawing its random weights, which takes longer than loading real ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

DRAWS = {"normal_", "uniform_", "kaiming_uniform_"}


class Undrawn(TorchFunctionMode):
    """A context in which parameters that would be random start as zeros."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, torch.nn.Parameter) and function.__name__ in DRAWS:
            target.detach().zero_()
            return target
        return function(*args, **kwargs)

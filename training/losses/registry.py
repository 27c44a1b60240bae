"""Make a run's loss terms from its settings."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import ismethod
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from open_clap.errors import InputError
from open_clap.io.urls import require_secrets
from open_clap.model import CLAP
from open_clap.plugins import definition_of, load_plugin, require_arguments
from training.losses.pairs import Pairs
from training.settings.methods import TERMS, LossConfig

Loss = Callable[[Pairs, LossConfig], Tensor]
"""Returns (own rows,), in float32."""

READABLE = ("frames", "swapped", "ema_tokens", "random_features")


@dataclass(frozen=True)
class Term:
    """One entry of `losses`. Its function may have `per_clip`, `columns`, `reads` and `build`."""

    name: str
    weight: float
    function: Loss
    per_clip: bool
    """Whether it scores each clip alone, and so sees a micro-batch with its tokens."""
    columns: tuple[str, ...]
    """The table columns that it reads."""
    reads: tuple[str, ...]
    """Those of `READABLE` that it needs in `Pairs`. With any, it is a per-clip term."""
    module: nn.Module | None
    """What holds its parameters, if it has any."""
    is_given: bool
    """Whether it came as an object of the user's, and was not made here from a name or class."""
    build: Callable[[CLAP], None] | None
    """Called once with the model, before training, to make layers that fit it."""

    def __call__(self, pairs: Pairs, config: LossConfig) -> Tensor:
        """Return a value for each of this rank's rows. A single value stands for all of them."""
        values, rows = self.function(pairs, config), len(pairs.rows)
        if not isinstance(values, Tensor) or values.numel() not in (1, rows):
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"the loss term {self.name} must return a tensor with a value for each of the "
                f"{rows} pairs.rows, got {got}"
            )
        return values.flatten().float().expand(rows)

    def refuse_untrained(self, model: nn.Module) -> None:
        """Have a gradient raise if it reaches a layer that the term holds and no optimizer has.

        That is so in a class which is no `nn.Module`, and in a plain list or dict within one.
        """
        owners = [*_parts(self.function), *(self.module.modules() if self.module else ())]
        of_model, name = {*map(id, model.modules())}, self.name
        fields = [vars(x) for x in owners if hasattr(x, "__dict__") and id(x) not in of_model]
        known = {*model.parameters(), *(self.module.parameters() if self.module else ())}
        # A term may train a layer by an optimizer of its own.
        for own in (one for some in fields for one in some.values() if isinstance(one, Optimizer)):
            known.update(one for group in own.param_groups for one in group["params"])

        def refuse(_: Tensor) -> None:
            raise InputError(
                f"the loss term {name} has a layer that would never be trained: make the term an "
                "nn.Module and keep lists in an nn.ModuleList, or call requires_grad_(False)"
            )

        for parameter in {*_parameters_in(fields)} - known:
            if parameter.requires_grad:
                weakref.finalize(self, parameter.register_hook(refuse).remove)


def create_terms(entries: Sequence[Mapping[str, Any]]) -> list[Term]:
    """Make a term for each entry. A name that repeats gets a number."""
    terms, names = [], []
    for entry in entries:
        arguments = {key: one for key, one in entry.items() if key not in ("class", "weight")}
        require_secrets(arguments)
        given = entry["class"] if "class" in entry else arguments.pop("name")
        found = find_loss(given) if isinstance(given, str) else given
        name = given.rpartition(":")[2] if isinstance(given, str) else definition_of(given).__name__
        if isinstance(found, type):
            require_arguments(found, f"the loss term {name}", **arguments)
            found, arguments = found(**arguments), {}
        if not callable(found):
            raise InputError(f"the loss term {name} cannot be called as term(pairs, config)")
        if isinstance(found, nn.Module) and arguments:
            raise InputError(f"the loss term {name} is made already, and takes no {min(arguments)}")
        require_arguments(found, f"the loss term {name}", None, None, **arguments)
        names.append(name)
        parts = _parts(found)
        reads = _names(parts, "reads")
        if unknown := {*reads} - {*READABLE}:
            raise InputError(
                f"the loss term {name} reads {min(unknown)}, not {' or '.join(READABLE)}"
            )
        terms.append(
            Term(
                name=name if (count := names.count(name)) == 1 else f"{name}-{count}",
                weight=float(entry.get("weight", 1)),
                function=partial(found, **arguments) if arguments else found,
                per_clip=bool(reads) or any(getattr(one, "per_clip", False) for one in parts),
                columns=_names(parts, "columns"),
                reads=reads,
                module=_module([*parts, *arguments.values(), *_bound_arguments(parts)], name),
                is_given=not isinstance(given, str | type),
                build=next((one.build for one in parts if hasattr(one, "build")), None),
            )
        )
    return terms


def find_loss(name: str) -> Any:
    return load_plugin(f"training.losses.{TERMS[name]}" if name in TERMS else name, "the loss")


def _parts(term: Any) -> list[Any]:
    """List a term with what it wraps: a `partial` its function, and a method its object."""
    if isinstance(term, partial):
        return [term, *_parts(term.func)]
    return [term, term.__self__] if ismethod(term) else [term]


def _parameters_in(value: Any, depth: int = 4) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Module | nn.Parameter):
        yield from value.parameters() if isinstance(value, nn.Module) else [value]
    elif depth and isinstance(value, list | tuple | dict):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _parameters_in(one, depth - 1)


def _names(parts: Sequence[Any], attribute: str) -> tuple[str, ...]:
    """Read an attribute of a term that is one name or several."""
    names = next((getattr(one, attribute) for one in parts if hasattr(one, attribute)), ())
    return (names,) if isinstance(names, str) else tuple(names)


def _bound_arguments(parts: Sequence[Any]) -> list[Any]:
    partials = [one for one in parts if isinstance(one, partial)]
    return [value for one in partials for value in (*one.args, *one.keywords.values())]


def _module(held: Sequence[Any], name: str) -> nn.Module | None:
    """Gather the modules and parameters that a term is made of or was given, to be trained."""
    modules = [one for one in held if isinstance(one, nn.Module)]
    if loose := [one for one in held if isinstance(one, nn.Parameter)]:
        modules.append(nn.ParameterList(loose))
    if any(nn.parameter.is_lazy(one) for module in modules for one in module.parameters()):
        raise InputError(f"the loss term {name} has a lazy layer: give each layer its size")
    return nn.ModuleList(modules) if len(modules) > 1 else next(iter(modules), None)

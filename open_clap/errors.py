"""Errors that the user can mend, and the checks that settings share."""

from typing import Any, Literal, get_args, get_origin, get_type_hints


class InputError(ValueError):
    """A mistake in a setting or a file. Commands print the message alone and exit with code 2."""


class AudioError(InputError):
    """A clip that cannot be used. Callers that read many clips may skip it."""


def flag(name: str) -> str:
    """Spell a setting as it is typed: `batch_size` is `--batch-size`."""
    return "--" + name.replace("_", "-")


def require_positive(config: object, *names: str) -> None:
    """Check that each named setting is above zero, unless it is unset."""
    for name in names:
        value = getattr(config, name)
        if value is not None and not value > 0:
            raise InputError(f"{flag(name)} must be positive, got {value}")


def require_range(config: object, *names: str, low: float = 0, below: float | None = None) -> None:
    """Check that each named setting is in [low, below), unless it is unset."""
    for name in names:
        value = getattr(config, name)
        if value is not None and not (value >= low and (below is None or value < below)):
            limit = "" if below is None else f" and below {below}"
            raise InputError(f"{flag(name)} must be at least {low}{limit}, got {value}")


def choices_of(hint: Any) -> tuple[str, ...]:
    """The values of a `Literal`, optional or not; none for any other type."""
    literals = [one for one in (hint, *get_args(hint)) if get_origin(one) is Literal]
    return get_args(literals[0]) if literals else ()


def require_choices(config: object) -> None:
    """Check that each setting annotated with a `Literal` holds one of its values."""
    for name, hint in get_type_hints(type(config)).items():
        choices, value = choices_of(hint), getattr(config, name)
        if choices and value not in choices and type(value) not in get_args(hint):
            raise InputError(f"{flag(name)} must be one of {', '.join(choices)}, got {value!r}")

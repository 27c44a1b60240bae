"""Say why a format cannot hold a model."""

from collections.abc import Mapping

from open_clap.errors import InputError


def refuse_unless(format_name: str, needs: Mapping[str, bool]) -> None:
    """Refuse an export unless the model has all that the format needs.

    `needs` maps each thing that the format needs to whether the model has it.
    """
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(
            f"the {format_name} format cannot hold this model: it needs {'; '.join(unmet)}"
        )

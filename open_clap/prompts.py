"""Turn a label into captions."""

from collections.abc import Sequence

from open_clap.errors import InputError

DEFAULT_PROMPT = "This is a sound of {}."


def fill_prompts(prompts: Sequence[str], label: str) -> list[str]:
    return [prompt.replace("{}", label.replace("_", " ")) for prompt in prompts or [DEFAULT_PROMPT]]


def require_slots(prompts: Sequence[str]) -> None:
    for prompt in prompts:
        if "{}" not in prompt:
            raise InputError(f"--prompt {prompt!r} has no {{}} to put the label in")

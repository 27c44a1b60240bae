"""Trained weights in any format, described in one way."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from open_clap.config import History, ModelConfig, TrainingNotes
from open_clap.huggingface import Location
from open_clap.model import CLAP, FOR_A_LOSS

Part = Literal["audio", "text", "shared"]
"""A tower, or the projections and logit scales."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a format names its tensors. The patterns are regular expressions."""

    names: Callable[[str], list[str]]
    """Its names for one of our tensors: several, if it splits the rows among them."""
    audio: str
    """How the names in the audio tower begin."""
    text: str
    unused: str = "(?!)"
    """Found in the names of tensors that no embedding depends on, or that we compute."""

    def split(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """Return views of one of our tensors, under this format's names."""
        names = self.names(name)
        return dict(zip(names, value.chunk(len(names)) if len(names) > 1 else [value], strict=True))

    def part_of(self, name: str) -> Part:
        if re.match(self.audio, name):
            return "audio"
        return "text" if re.match(self.text, name) else "shared"


OWN_LAYOUT = Layout(
    names=lambda name: [name], audio=r"audio_tower\.", text=r"text_tower\.", unused=FOR_A_LOSS
)


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    name: str
    """As the user gave it."""
    settings: Mapping[str, Any]
    """Flat model settings, as far as they are known; the others have their defaults."""
    layout: Layout
    read: Callable[[], Mapping[str, Tensor]]
    """Returns the tensors under the layout's names. Only this reads or downloads them."""
    audio_files: Location | None = None
    """Where the architecture of a Hugging Face audio tower is."""
    text_files: Location | None = None
    """Where the tokenizer is, and the architecture of a Hugging Face text tower."""
    notes: TrainingNotes = field(default_factory=TrainingNotes)
    history: History = field(default_factory=History)
    run: Callable[[ModelConfig], CLAP] | None = None
    """For a format whose graphs can be run but not read: makes a model that runs them."""

    @property
    def has_text(self) -> bool:
        return "tmodel" in self.settings


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Apply each substitution in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name

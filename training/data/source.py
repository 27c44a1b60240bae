"""What the trainer needs from a set of clips, whatever it is stored as."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from open_clap.audio.decode import Waveform
from open_clap.prompts import fill_prompts


@dataclass(frozen=True)
class Annotations:
    """What is written about a clip: at least one caption or label."""

    captions: Sequence[str] = ()
    labels: Sequence[str] = ()

    def texts(self, prompts: Sequence[str]) -> Sequence[str]:
        """The captions or, for a clip that has none, its labels put into the prompts."""
        return self.captions or [
            text for label in self.labels for text in fill_prompts(prompts, label)
        ]


class Source(ABC):
    """Clips addressed by index."""

    fingerprint: str
    """Changes when the clips or their texts do, but not when they are moved."""
    notes: Sequence[str] = ()
    """What was left out on opening, for the log."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def annotations(self, index: int) -> Annotations: ...

    @abstractmethod
    def read(self, index: int, sample_rate: int) -> Waveform:
        """The whole clip in mono, or an `AudioError` that names it."""

"""What the trainer needs from a set of clips, whatever it is stored as."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self
from unicodedata import normalize

from open_clap.audio.decode import Waveform
from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError
from open_clap.prompts import fill_prompts

MAX_CAPTION_CHARACTERS = 20_000
LOG_MEL_SUFFIX = ".npy"


@dataclass(frozen=True)
class Annotations:
    """What is written about a clip: at least one caption or label."""

    captions: Sequence[str] = ()
    labels: Sequence[str] = ()

    @classmethod
    def checked(cls, captions: Iterable[str], labels: Iterable[str]) -> Self:
        """Tidy texts as a user wrote them. The `AudioError` for bad ones names no clip."""
        kept = cls(_tidy(captions), list(dict.fromkeys(_tidy(labels))))
        if not kept.captions and not kept.labels:
            raise AudioError("has no caption or label")
        return kept

    def texts(self, prompts: Sequence[str]) -> Sequence[str]:
        """The captions or, for a clip that has none, its labels put into the prompts."""
        return self.captions or [
            text for label in self.labels for text in fill_prompts(prompts, label)
        ]


class Samples(NamedTuple):
    """Audio that is in no file."""

    waveform: Waveform
    rate: int


class Item(NamedTuple):
    """One clip, with its audio not yet read."""

    id: str
    audio: Excerpt | Samples
    file_name: str
    """Of the audio, also where that lies within an archive."""
    annotations: Annotations
    columns: Mapping[str, str] = {}
    """Its cells in the columns that the source was asked to keep."""

    @property
    def suffix(self) -> str:
        return "".join(self.file_name.rpartition(".")[1:]).lower()


class Omissions(NamedTuple):
    """What a source left out on opening. Each is a sentence that names its row, file or shard."""

    absent: Sequence[str] = ()
    """Holes, which corpora from YouTube always have."""
    bad: Sequence[str] = ()
    lost: int = 0
    """The rows and clips that `bad` stands for: a shard that is cut off loses many."""

    @property
    def dropped(self) -> int:
        return len(self.absent) + self.lost


class Source(ABC):
    """Clips addressed by index."""

    name: str
    fingerprint: str
    """Changes when the clips or their texts do, but not when they are moved."""
    omissions = Omissions()
    has_log_mels = False
    """Whether any clip is stored as a spectrogram."""
    front_ends: Sequence[str] = ()
    """How those were made, as far as is known: each distinct description, as JSON."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def item(self, index: int) -> Item: ...

    def annotations(self, index: int) -> Annotations:
        return self.item(index).annotations


def _tidy(texts: Iterable[str]) -> list[str]:
    kept = []
    for text in texts:
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise AudioError(f"has a text of more than {MAX_CAPTION_CHARACTERS} characters")
        if not text.isascii():
            # JSON can spell half of a character.
            if text.encode(errors="ignore").decode() != text:
                raise AudioError("has a text that is not valid Unicode")
            # An accent has two spellings, which would be different tokens.
            text = normalize("NFC", text)
        if text := text.strip():
            kept.append(text)
    return kept

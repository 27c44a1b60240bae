"""Turn captions into token ids, padded only to the longest of their batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from open_clap.config import BYTES, ModelConfig
from open_clap.errors import InputError
from open_clap.huggingface import Location, fetching
from open_clap.plugins import is_plugin
from open_clap.towers.base import length_mask
from open_clap.towers.registry import TEXT_TOWERS

# The most tokens that stand for no text, such as those of the start and the end.
MARKERS = 4


class Tokenizer(ABC):
    vocabulary_size: int
    pad_id: int
    max_length: int

    def __call__(self, captions: str | Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return ids (batch, tokens) and their mask (batch, tokens), False at padding."""
        captions = [captions] if isinstance(captions, str) else list(captions)
        rows = [torch.tensor(row, dtype=torch.long) for row in self.encode(captions)]
        ids = pad_sequence(rows, batch_first=True, padding_value=self.pad_id)
        return ids, length_mask(torch.tensor([len(row) for row in rows]), ids.shape[1])

    def count_cut(self, captions: Iterable[str]) -> int:
        """Count the captions that have more than `max_length` tokens."""
        # A token has at least a byte, so most captions need no closer look.
        long = [one for one in captions if len(one.encode()) + MARKERS > self.max_length]
        roomier = copy(self)
        roomier.max_length += 1
        return sum(len(row) > self.max_length for row in roomier.encode(long)) if long else 0

    @abstractmethod
    def encode(self, captions: list[str]) -> list[list[int]]:
        """Return each caption's unpadded ids.

        One that is too long is cut, and keeps its end token.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write whatever files it takes to load this tokenizer offline."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes between a start and an end token: any language, and nothing to download."""

    START, END = 256, 257
    pad_id = 258
    vocabulary_size = 259

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length

    def encode(self, captions: list[str]) -> list[list[int]]:
        return [[self.START, *text.encode()[: self.max_length - 2], self.END] for text in captions]

    def save(self, folder: Path) -> None:
        """Write nothing, since this tokenizer has no files."""


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: Location, max_length: int) -> None:
        from transformers import AutoTokenizer

        with fetching("tokenizer of", name) as place:
            self.backend = AutoTokenizer.from_pretrained(**place, trust_remote_code=False)
        # From a folder with no vocabulary, transformers makes a tokenizer that knows no words.
        if len(self.backend) <= len(self.backend.all_special_ids):
            raise InputError(f"cannot load the tokenizer of {str(name)!r}: it has no vocabulary")
        self.max_length = max_length
        self.vocabulary_size = len(self.backend)
        # Padding is masked, so any id serves a tokenizer that has none for it.
        self.pad_id = self.backend.pad_token_id or 0

    def encode(self, captions: list[str]) -> list[list[int]]:
        rows = self.backend(captions, truncation=True, max_length=self.max_length)["input_ids"]
        return [row or [self.pad_id] for row in rows]

    def save(self, folder: Path) -> None:
        self.backend.save_pretrained(folder)


def create_tokenizer(config: ModelConfig, saved: Location | None = None) -> Tokenizer:
    """Build the text tower's tokenizer, from the files in `saved` if that is given."""
    if config.tmodel in TEXT_TOWERS or is_plugin(config.tmodel):
        if config.tokenizer == BYTES:
            return ByteTokenizer(config.text_max_length)
        return HuggingFaceTokenizer(saved or config.tokenizer, config.text_max_length)
    if config.tokenizer != BYTES:
        raise InputError(f"--tokenizer is for towers from scratch; {config.tmodel} brings its own")
    tokenizer = HuggingFaceTokenizer(saved or config.tmodel, config.text_max_length)
    if config.text_max_length > tokenizer.backend.model_max_length:
        raise InputError(
            f"--text-max-length {config.text_max_length} is more than the "
            f"{tokenizer.backend.model_max_length} tokens that {config.tmodel} takes"
        )
    return tokenizer

"""Use and train a model as one of sentence-transformers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modality import infer_modality
from sentence_transformers.base.modules import InputModule
from torch.nn import functional as F

from open_clap.audio.arrays import waveform_of
from open_clap.audio.fit import covering_clips, stack_clips
from open_clap.audio.recording import Recording
from open_clap.errors import InputError
from open_clap.files import has_audio_suffix
from open_clap.huggingface import Location
from open_clap.model import CLAP
from open_clap.weights.folder import write_folder
from open_clap.weights.loading import load


def as_sentence_transformer(model: CLAP | Location, **options: Any) -> SentenceTransformer:
    """Wrap a model, or anything that `open_clap.load` takes. `options` go to the wrapper."""
    module = CLAPModule(model if isinstance(model, CLAP) else load(model))
    return SentenceTransformer(modules=[module], **options)


class CLAPModule(InputModule):
    """Embeds texts, paths of audio files, and dicts with an `array` and its `sampling_rate`.

    A string that looks like the path of audio is one, and must exist. `{"text": ...}` and
    `{"audio": ...}` leave no doubt.
    """

    def __init__(self, model: CLAP) -> None:
        super().__init__()
        if model.config.clap_mlploss:
            raise InputError("sentence-transformers has no place for the MLPs of --clap-mlploss")
        self.model, self.max_seq_length = model, model.config.text_max_length

    @property
    def modalities(self) -> list[Any]:
        return ["text", "audio"]

    def get_embedding_dimension(self) -> int:
        return self.model.config.embed_dim

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **_: Any) -> dict:
        """Make a batch's tensors. Each recording becomes the clips that cover it."""
        sides = [self._side_and_content(one) for one in inputs]
        kinds, inputs = {side for side, _ in sides}, [content for _, content in sides]
        if kinds == {"text"}:
            ids, mask = self.model.tokenizer([(prompt or "") + text for text in inputs])
            return {"input_ids": ids, "attention_mask": mask}
        if kinds != {"audio"}:
            raise InputError("encode texts and audio in separate calls")
        framing, clips, owners = self.model.config.front_end, [], []
        for row, audio in enumerate(inputs):
            recording = Recording.in_memory(waveform_of(audio, framing))
            clips += (own := [*covering_clips(recording, framing)])
            owners += [row] * len(own)
        audio, lengths, views = stack_clips(clips)
        shares = F.one_hot(torch.tensor(owners)).T.float()
        features = {"input_values": audio, "lengths": lengths, "shares": shares}
        return features if views is None else {**features, "views": views}

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        if "input_ids" in features:
            rows = self.model.encode_text(features["input_ids"], features["attention_mask"])
        else:
            given = features["input_values"], features["lengths"], features.get("views")
            rows = F.normalize(features["shares"] @ self.model.encode_clips(*given))
        return {**features, "sentence_embedding": rows}

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        """Write a model folder, so that `open_clap.load` opens the same one."""
        write_folder(self.model, Path(output_path))

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", *_: Any, **options: Any) -> Self:
        wanted = ("token", "cache_folder", "revision", "local_files_only")
        where = {name: options[name] for name in wanted if name in options}
        return cls(
            load(cls.load_dir_path(model_name_or_path, subfolder, **where) or model_name_or_path)
        )

    def _side_and_content(self, given: Any) -> tuple[object, Any]:
        if isinstance(given, dict) and given.keys() in ({"audio"}, {"text"}):
            return next(iter(given.items()))
        is_cell = isinstance(given, dict) and given.keys() == {"bytes", "path"}
        if is_cell or isinstance(given, os.PathLike | bytes):
            return "audio", given
        # sentence-transformers takes any string that is no file for text.
        if isinstance(given, str) and _looks_like_a_path(given):
            if not os.path.isfile(path := Path(given).expanduser()):  # noqa: PTH113
                raise InputError(f'{given}: no such file. If it is a text, give {{"text": ...}}')
            return "audio", path
        return infer_modality(given, self.modalities), given


def _looks_like_a_path(text: str) -> bool:
    """Tell whether a string ends as audio files do, or is one word that leads into a folder."""
    folder, slash, name = text.rpartition("/")
    is_in_folder = bool(slash and name) and " " not in text and os.path.isdir(folder)  # noqa: PTH112
    return has_audio_suffix(text) or is_in_folder

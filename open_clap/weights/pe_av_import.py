"""Open the audio and text towers of a PE-AV model that transformers saved."""

import re
import shutil
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.huggingface import Location, encoder_front_end, fetching
from open_clap.model import INITIAL_LOG_SCALE
from open_clap.weights.pretrained import OWN_LAYOUT, Pretrained
from open_clap.weights.transformers_import import read_weights

FAMILIES = ("pe_audio", "pe_audio_video")
# The model for video holds each tower several times, and a file has any one of those copies.
OUR_NAMES = {
    r"(audio_model\.|audio_video_encoder\.embedder\.)?audio_encoder\.": "audio_tower.encoder.",
    r"(audio_model\.|video_model\.)?text_model\.": "text_tower.encoder.",
    r"(audio_model\.)?audio_head\.layer_norm\.": "audio_projection.0.",
    r"(audio_model\.)?audio_head\.proj\.": "audio_projection.1.",
    r"(audio_model\.)?text_audio_head\.layer_norm\.": "text_projection.0.",
    r"(audio_model\.)?text_audio_head\.proj\.": "text_projection.1.",
}


def open_pe_av(
    name: str, folder: Location, description: dict[str, Any], fetch: Callable[[str], Path]
) -> Pretrained:
    """Open one, with the arguments of `open_transformers`. Nothing of its video side is built."""
    from transformers import AutoTokenizer, PeAudioConfig, PeAudioFeatureExtractor

    if "PeAudioFrameLevelModel" in (description.get("architectures") or ()):
        raise InputError(f"{name} embeds frames and not clips: use a PE-AV model")
    audio = (description.get("audio_video_config") or description).get("audio_config")
    with fetching("model and processor in", folder) as place:
        config: Any = PeAudioConfig(text_config=description.get("text_config"), audio_config=audio)
        extractor = PeAudioFeatureExtractor.from_pretrained(**place)
        tokenizer = AutoTokenizer.from_pretrained(
            **place, config=config.text_config, trust_remote_code=False
        )

    def read() -> Mapping[str, Tensor]:
        # Its own scale is for embeddings that are not normalised.
        tensors = {f"logit_scale_{side}": torch.tensor(INITIAL_LOG_SCALE) for side in "at"}
        for theirs, tensor in read_weights(name, fetch).items():
            for pattern, ours in OUR_NAMES.items():
                if start := re.match(pattern, theirs):
                    tensors[ours + theirs[start.end() :]] = tensor
        return tensors

    # Each tower's files, laid out as in a model folder of ours.
    weakref.finalize(read, shutil.rmtree, files := Path(mkdtemp()), ignore_errors=True)
    for part in (config.audio_config, extractor):
        part.save_pretrained(files / "audio")
    for part in (config.text_config, tokenizer):
        part.save_pretrained(files / "text")
    settings = {
        **encoder_front_end(extractor.to_dict()),
        **{"amodel": "pe-av", "tmodel": "pe-av", "text_pooling": "cls", "projection": "linear"},
        "embed_dim": config.text_config.hidden_size,
        "text_max_length": min(512, tokenizer.model_max_length),
    }
    return Pretrained(
        name=name,
        settings=settings,
        layout=OWN_LAYOUT,
        read=read,
        audio_files=files / "audio",
        text_files=files / "text",
    )

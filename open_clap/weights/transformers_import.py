"""Read CLAP and PE-AV models in transformers' format."""

import re
import shutil
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.huggingface import Location, encoder_front_end, fetching
from open_clap.io.formats import parse_json
from open_clap.model import INITIAL_LOG_SCALE
from open_clap.weights.folder import unpack_notes
from open_clap.weights.laion_import import HTSAT_BY_WIDTH, laion_name
from open_clap.weights.pretrained import OWN_LAYOUT, Layout, Pretrained, renamed
from open_clap.weights.tensor_file import read_tensor_file

# ---- Open a model that was saved by transformers' `ClapModel`.

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
FROM_LAION = {
    r"^(audio|text)_projection\.0": r"\1_projection.linear1",
    r"^(audio|text)_projection\.2": r"\1_projection.linear2",
    r"^text_branch": "text_model",
    r"^audio_branch": "audio_model.audio_encoder",
    r"\.bn0\.": ".batch_norm.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.attn\.proj\.": ".attention.output.dense.",
    r"\.attn\.": ".attention.self.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
EXTRACTOR_NAMES = {
    "sample_rate": "sampling_rate",
    "clip_seconds": "max_length_s",
    "data_filling": "padding",
    "fft_samples": "fft_window_size",
    "hop_samples": "hop_length",
    "mels": "feature_size",
    "fmin": "frequency_min",
    "fmax": "frequency_max",
}
# Other values would leave every shape intact, and yet be another model.
FIXED_AUDIO_SETTINGS = {"spec_size": 256, "hidden_act": "gelu", "layer_norm_eps": 1e-5}
LENGTH_KEY = "open_clap_text_max_length"
"""Where our own exports say how long a caption may be, which the config has no place for."""


def _names(name: str) -> list[str]:
    name = renamed(laion_name(name, "HTSAT", "roberta"), FROM_LAION)
    parts = ("query", "key", "value")
    return [name.replace("qkv", part) for part in parts] if ".qkv." in name else [name]


TRANSFORMERS_LAYOUT = Layout(
    names=_names,
    audio=r"audio_model\.",
    text=r"text_model\.",
    unused=r"\.(position_ids|token_type_ids|relative_position_index)$",
)


def open_transformers(
    name: str, folder: Location, description: dict[str, Any], fetch: Callable[[str], Path]
) -> Pretrained:
    """Open a CLAP model in transformers' format.

    `description` is the folder's config, and `fetch` gives the path of a large file in it.
    """
    from transformers import ClapConfig, ClapFeatureExtractor

    with fetching("model and processor in", folder) as place:
        config: Any = ClapConfig.from_dict(description)
        extractor = ClapFeatureExtractor.from_pretrained(**place)
    audio = config.audio_config
    unusual = [key for key, value in FIXED_AUDIO_SETTINGS.items() if getattr(audio, key) != value]
    if audio.patch_embeds_hidden_size not in HTSAT_BY_WIDTH:
        unusual.append("patch_embeds_hidden_size")
    if config.projection_hidden_act != "relu":
        unusual.append("projection_hidden_act")
    if unusual:
        raise InputError(f"{name} differs from every HTS-AT CLAP model in {', '.join(unusual)}")

    settings = {ours: getattr(extractor, theirs) for ours, theirs in EXTRACTOR_NAMES.items()}
    settings |= {
        "amodel": HTSAT_BY_WIDTH[audio.patch_embeds_hidden_size],
        "tmodel": "roberta",
        "embed_dim": config.projection_dim,
        "enable_fusion": audio.enable_fusion,
    }
    if audio.enable_fusion:
        one_stack = audio.fusion_type == "channel_map"
        settings |= {"data_truncating": "fusion", "mel_scale": "htk"}
        settings["fusion_type"] = "channel_map" if one_stack else "aff_2d"
    if length := description.get(LENGTH_KEY):
        settings["text_max_length"] = length

    return Pretrained(
        name=name,
        settings=settings,
        layout=TRANSFORMERS_LAYOUT,
        read=partial(read_weights, name, fetch),
        text_files=folder,
        **unpack_notes(description, name),
    )


def read_weights(name: str, fetch: Callable[[str], Path]) -> Mapping[str, Tensor]:
    """Read the tensors of a model in transformers' format, from one file or from shards."""
    for file in WEIGHTS_FILES:
        if path := _if_present(fetch, file):
            return read_tensor_file(path)
        if index := _if_present(fetch, f"{file}.index.json"):
            parts = (read_tensor_file(fetch(part)) for part in _parts(index))
            return {key: tensor for part in parts for key, tensor in part.items()}
    raise InputError(f"cannot find or download {' or '.join(WEIGHTS_FILES)} in {name}")


def _if_present(fetch: Callable[[str], Path], file: str) -> Path | None:
    with suppress(InputError):
        return path if (path := fetch(file)).exists() else None
    return None


def _parts(index: Path) -> list[str]:
    """List the files of sharded weights, which lie beside their index."""
    try:
        return sorted(
            {Path(one).name for one in parse_json(index.read_bytes())["weight_map"].values()}
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{index} does not list the files of the weights") from error


# ---- Open the audio and text towers of a PE-AV model that transformers saved.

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

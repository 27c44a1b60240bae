"""Open a model that was saved by transformers' `ClapModel`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from open_clap.errors import InputError
from open_clap.huggingface import Location, fetching
from open_clap.io.formats import parse_json
from open_clap.weights.laion_import import HTSAT_BY_WIDTH, laion_name
from open_clap.weights.pretrained import Layout, Pretrained, renamed
from open_clap.weights.tensor_file import read_tensor_file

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

    return Pretrained(
        name=name,
        settings=settings,
        layout=TRANSFORMERS_LAYOUT,
        read=partial(read_weights, name, fetch),
        text_files=folder,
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

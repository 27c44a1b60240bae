"""Open LAION-CLAP's checkpoints, and the AudioSet checkpoints of HTS-AT and PANN.

They do not say what model they hold, so that is read from their tensors.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from open_clap.audio.mel_filters import mel_filters
from open_clap.config import CLIP_TEXT, FrontEndConfig
from open_clap.errors import InputError
from open_clap.presets import CLIP_DEFAULTS, FRONT_END_SETTINGS, VARIANTS
from open_clap.weights.laion_names import laion_layout
from open_clap.weights.pretrained import Pretrained, renamed
from open_clap.weights.tensor_file import read_tensor_file

Tensors = Mapping[str, Tensor]

HTSAT_BY_WIDTH = {96: "HTSAT-tiny", 128: "HTSAT-base", 256: "HTSAT-large"}
PANN_BY_DEPTH = {4: "PANN-6", 5: "PANN-10", 6: "PANN-14"}
TEXT_BY_VOCABULARY = {50265: "roberta", 30522: "bert"}
CLIP_HEAD_DIM = 64
MEL_FILTERS = "audio_branch.logmel_extractor.melW"
PREFIXES = {r"^(module\.|_orig_mod\.|clap_model\.)+": "", r"^sed_model\.": "audio_branch."}
SETTINGS_KEY = "open_clap_settings"
"""Where our own exports keep the settings that leave no trace in the weights."""


def open_laion(name: str, path: Path) -> Pretrained:
    content = read_tensor_file(path)
    tensors = _tensors(content)
    settings = _audio_tower(tensors, path)
    if "audio_projection.0.weight" in tensors:
        settings |= _front_end(tensors, path) | _text_tower(tensors, path)
        settings |= {
            "embed_dim": len(tensors["audio_projection.0.weight"]),
            "enable_fusion": "fusion_type" in settings,
            "data_filling": "repeatpad",
        }
        settings |= content.get(SETTINGS_KEY) or _run_settings(path, settings.get("tmodel"))
    if "fusion_type" in settings:
        settings |= {"enable_fusion": True, "data_truncating": "fusion", "mel_scale": "htk"}
    tmodel = settings.get("tmodel")
    return Pretrained(
        name=name,
        settings=settings,
        layout=laion_layout(settings["amodel"], tmodel),
        read=lambda: tensors,
        text_files=None if tmodel == CLIP_TEXT else tmodel,
    )


def _tensors(content: Any) -> dict[str, Tensor]:
    """The weights, named as in a CLAP model."""
    for key in ("state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    items = content.items() if isinstance(content, dict) else []
    tensors = {renamed(str(k), PREFIXES): v for k, v in items if isinstance(v, Tensor)}
    if "bn0.weight" in tensors:
        return {f"audio_branch.{name}": value for name, value in tensors.items()}
    return tensors


def _audio_tower(tensors: Tensors, path: Path) -> dict[str, Any]:
    def has(part: str) -> bool:
        return any(part in name for name in tensors)

    if (first := tensors.get("audio_branch.patch_embed.proj.weight")) is not None:
        amodel = HTSAT_BY_WIDTH.get(len(first))
    elif (first := tensors.get("audio_branch.conv_block1.conv1.weight")) is not None:
        amodel = PANN_BY_DEPTH.get(sum(has(f"conv_block{n}.conv1") for n in range(1, 8)))
    if first is None or amodel is None:
        raise InputError(f"{path} holds no HTS-AT or PANN audio tower in a layout that is known")
    if first.shape[1] > 1:
        return {"amodel": amodel, "fusion_type": "channel_map"}
    method = "iaff" if has("local_att2") else "aff" if has("local_att") else "daf"
    for axes in ("1d", "2d"):
        if has(f"mel_conv{axes}"):
            return {"amodel": amodel, "fusion_type": f"{method}_{axes}"}
    return {"amodel": amodel}


def _front_end(tensors: Tensors, path: Path) -> dict[str, Any]:
    """The plain front end or a variant's, whichever has the stored filters."""
    if (stored := tensors.get(MEL_FILTERS)) is None:
        return {}
    for variant in [{}, *VARIANTS.values()]:
        settings = {name: value for name, value in variant.items() if name in FRONT_END_SETTINGS}
        filters = mel_filters(FrontEndConfig(**settings))
        if filters.shape == stored.shape and torch.allclose(filters, stored.float(), atol=1e-4):
            return settings
    raise InputError(f"{path} has mel filters that none of LAION-CLAP's models has")


def _text_tower(tensors: Tensors, path: Path) -> dict[str, Any]:
    if "text_branch.shared.weight" in tensors:
        return {"tmodel": "bart", "text_pooling": "padded_mean"}
    if (words := tensors.get("text_branch.embeddings.word_embeddings.weight")) is not None:
        if len(words) not in TEXT_BY_VOCABULARY:
            raise InputError(f"{path} has a text tower of {len(words)} words: not roberta or bert")
        return {"tmodel": TEXT_BY_VOCABULARY[len(words)]}
    if (positions := tensors.get("positional_embedding")) is not None:
        return CLIP_DEFAULTS | {
            "tmodel": CLIP_TEXT,
            "text_max_length": positions.shape[0],
            "text_width": positions.shape[1],
            "text_heads": positions.shape[1] // CLIP_HEAD_DIM,
            "text_depth": sum(name.endswith(".ln_1.weight") for name in tensors),
        }
    return {}


def _run_settings(path: Path, tmodel: str | None) -> dict[str, Any]:
    """What the `params.txt` of the run that wrote `checkpoints/<file>` adds, if it is there."""
    params = path.parent.parent / "params.txt"
    if path.parent.name != "checkpoints" or not params.is_file():
        return {}
    lines = (line.partition(":") for line in params.read_text(errors="replace").splitlines())
    values = {key.strip(): value.strip() for key, _, value in lines}
    return {
        "data_filling": values.get("data_filling", "repeatpad"),
        "force_quick_gelu": tmodel == CLIP_TEXT and values.get("force_quick_gelu") == "True",
        "clap_mlploss": values.get("clap_mlploss") == "True",
    }

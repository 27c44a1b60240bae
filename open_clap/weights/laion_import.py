"""Read LAION-CLAP's checkpoints: its names for our tensors, and the settings that they imply."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from open_clap.audio.logmel import mel_filters
from open_clap.config import (
    CLIP_DEFAULTS,
    CLIP_TEXT,
    ELIDED,
    FRONT_END_SETTINGS,
    VARIANTS,
    FrontEndConfig,
)
from open_clap.errors import InputError
from open_clap.weights.folder import unpack_notes
from open_clap.weights.pretrained import Layout, Pretrained, renamed
from open_clap.weights.tensor_file import read_tensor_file

# ---- What LAION-CLAP calls each of our tensors.

# Each table is applied from top to bottom.
FUSION = {
    r"input\.fusion\.crop_encoder": "mel_conv1d",
    r"input\.fusion\.": "fusion.",
    r"fusion\.crop_encoder": "mel_conv2d",
    r"fusion\.gate\.here": "fusion_model.local_att",
    r"fusion\.second_here": "fusion_model.local_att2",
    # Its layers come after a pooling layer there.
    r"fusion\.gate\.overall\.4": "fusion_model.global_att.5",
    r"fusion\.gate\.overall\.3": "fusion_model.global_att.4",
    r"fusion\.gate\.overall\.1": "fusion_model.global_att.2",
    r"fusion\.gate\.overall\.0": "fusion_model.global_att.1",
    r"input\.norm": "bn0",
}
HTSAT = {
    r"^fusion\.crop_encoder\.0": "patch_embed.mel_conv2d",
    r"^fusion\.": "patch_embed.fusion.",
    **FUSION,
    r"patch_embedding": "patch_embed.proj",
    r"patch_norm": "patch_embed.norm",
    r"attention_norm": "norm1",
    r"mlp_norm": "norm2",
    r"attention\.position_bias": "attn.relative_position_bias_table",
    r"attention\.qkv": "attn.qkv",
    r"attention\.out": "attn.proj",
    r"mlp\.0": "mlp.fc1",
    r"mlp\.2": "mlp.fc2",
}
PANN = {
    **FUSION,
    **{rf"^layers\.{block}": f"conv_block{block + 1}" for block in range(6)},
    r"^head": "fc1",
}
TEXT = {
    # Hugging Face towers keep their own names.
    r"^encoder\.": "text_branch.",
    # CLIP's tower
    r"^embedding\.": "token_embedding.",
    r"^positions": "positional_embedding",
    r"^norm\.": "ln_final.",
    r"^(layers\.\d+)\.attention_norm": r"\1.ln_1",
    r"^(layers\.\d+)\.mlp_norm": r"\1.ln_2",
    r"^(layers\.\d+)\.qkv\.": r"\1.attn.in_proj_",
    r"^(layers\.\d+)\.attention_out": r"\1.attn.out_proj",
    r"^(layers\.\d+)\.mlp\.0": r"\1.mlp.c_fc",
    r"^(layers\.\d+)\.mlp\.2": r"\1.mlp.c_proj",
    r"^layers": "text_branch.resblocks",
}
BART = {r"^encoder\.": "text_branch.encoder."}

UNUSED = (
    # Constants
    r"\.(position_ids|token_type_ids|attn_mask|relative_position_index)$",
    r"^audio_branch\.(spectrogram_extractor|logmel_extractor)\.",
    # AudioSet's tagging heads, and the layers that only the four-term loss reads
    r"^audio_branch\.(tscam_conv|head|fc_audioset)\.",
    r"^(audio|text)_transform\.",
    # Stored but never called
    r"\.global_att2\.",
    r"^text_branch\.(decoder|shared)\.",
    # A linear probe's head
    r"^lp_layer\.",
)


def laion_name(name: str, amodel: str, tmodel: str | None) -> str:
    tower, _, within = name.partition(".")
    if tower == "audio_tower":
        return "audio_branch." + renamed(within, PANN if amodel.startswith("PANN") else HTSAT)
    if tower == "text_tower":
        return renamed(within, BART if tmodel == "bart" else TEXT)
    return name.replace("_transform.", "_transform.sequential.")


def laion_layout(amodel: str, tmodel: str | None) -> Layout:
    return Layout(
        names=lambda name: [laion_name(name, amodel, tmodel)],
        audio=r"audio_branch\.",
        text=r"(text_branch|token_embedding|positional_embedding|ln_final)\b",
        unused="|".join(UNUSED),
    )


# ---- Open LAION-CLAP's checkpoints, and the AudioSet checkpoints of HTS-AT and PANN.
# They do not say what model they hold, so that is read from their tensors.

Tensors = Mapping[str, Tensor]

HTSAT_BY_WIDTH = {96: "HTSAT-tiny", 128: "HTSAT-base", 256: "HTSAT-large"}
PANN_BY_DEPTH = {4: "PANN-6", 5: "PANN-10", 6: "PANN-14"}
TEXT_BY_VOCABULARY = {50265: "roberta", 30522: "bert"}
CLIP_HEAD_DIM = 64
MEL_FILTERS = "audio_branch.logmel_extractor.melW"
PREFIXES = {r"^(module\.|_orig_mod\.|clap_model\.)+": "", r"^sed_model\.": "audio_branch."}
SETTINGS_KEY = "open_clap_settings"
"""Where our own exports keep the settings that leave no trace in the weights."""
TENSORS_KEY = "open_clap_tensors"
"""Where they keep the tensors that LAION-CLAP would refuse."""
TOKENIZER_FOLDER = "tokenizer"
"""Beside such an export, if its tokenizer is not on the Hub."""


def open_laion(name: str, path: Path) -> Pretrained:
    content = read_tensor_file(path)
    tensors, notes = _tensors(content), {}
    settings = _audio_tower(tensors, path)
    if "audio_projection.0.weight" in tensors:
        settings |= _front_end(tensors, path) | _text_tower(tensors, path)
        settings |= {
            "embed_dim": len(tensors["audio_projection.0.weight"]),
            "enable_fusion": "fusion_type" in settings,
            "data_filling": "repeatpad",
        }
        settings |= content.get(SETTINGS_KEY) or _run_settings(path, settings.get("tmodel"))
        tensors |= content.get(TENSORS_KEY, {})
        notes = unpack_notes(content, name)
    if "fusion_type" in settings:
        settings |= {"enable_fusion": True, "data_truncating": "fusion", "mel_scale": "htk"}
    tmodel = settings.get("tmodel")
    beside = path.with_name(TOKENIZER_FOLDER) if ELIDED in settings.get("tokenizer", "") else None
    return Pretrained(
        name=name,
        settings=settings,
        layout=laion_layout(settings["amodel"], tmodel),
        read=lambda: tensors,
        text_files=beside if tmodel == CLIP_TEXT else tmodel,
        **notes,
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

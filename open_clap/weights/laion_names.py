"""What LAION-CLAP calls each of our tensors."""

from open_clap.weights.pretrained import Layout, renamed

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

"""Text towers that wrap a Hugging Face encoder, or a decoder-only language model."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.huggingface import (
    ALIASES,
    Location,
    load_encoder,
    longest_stack,
    read_architecture,
    split_revision,
)
from open_clap.kernels.layers import onednn_linears
from open_clap.towers.base import Tower, TowerOutput, pool, require_causal_pooling
from open_clap.towers.packing import pack, unpack

POOLER_BY_DEFAULT = {ALIASES["roberta"], ALIASES["bert"]}
# Given a plain padding mask, transformers reads it on the host to see if it can be left out.
# These families take a ready-made one instead, so the host does not wait for the device.
TAKE_ATTENTION_MASK = {"bart", "bert", "distilbert", "roberta", "xlm-roberta"}
# These add positions before their layers, which so can be run on packed captions.
TAKE_PACKED = {"bert", "roberta", "xlm-roberta"}
# What the text side of a transformers CLAP model has in common with RoBERTa.
ROBERTA_SETTINGS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("intermediate_size", "max_position_embeddings", "type_vocab_size", "layer_norm_eps"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
)


class HuggingFaceText(Tower):
    def __init__(self, config: ModelConfig, model: Any) -> None:
        """Wrap a transformers model. Of an encoder-decoder, only the encoder is kept."""
        super().__init__()
        self.architecture = model.config
        self.architecture.use_cache = False
        self.encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        self.dim = model.config.hidden_size
        self.max_length = config.text_max_length
        self.pooling = _pooling(config, model.config)
        self.packs = model.config.model_type in TAKE_PACKED and self.pooling != "padded_mean"
        self.graphable = model.config.model_type in TAKE_ATTENTION_MASK

        has_pooler = getattr(self.encoder, "pooler", None) is not None
        if self.pooling == "pooler" and not has_pooler:
            raise InputError(f"{config.tmodel} has no pooler: use --text-pooling mean")
        # Every trainable parameter must get a gradient at every step.
        if self.pooling != "pooler" and has_pooler:
            self.encoder.pooler = None
        if hasattr(self.encoder, "layerdrop"):
            self.encoder.layerdrop = 0.0
        self.train()

    @classmethod
    def create(cls, config: ModelConfig, saved: Location | None) -> Self:
        """Start from the published weights or, with the files of `save`, from random ones."""
        from transformers import RobertaConfig, RobertaModel

        architecture = read_architecture("text encoder", saved or config.tmodel)
        if saved and architecture.model_type == "clap":
            shared = {name: getattr(architecture.text_config, name) for name in ROBERTA_SETTINGS}
            return cls(config, RobertaModel(RobertaConfig(**shared)))
        if architecture.sub_configs or not hasattr(architecture, "vocab_size"):
            raise InputError(
                f"--tmodel {config.tmodel} is not a text model; --pretrained-text takes the text "
                "tower of a CLAP model"
            )
        return cls(config, load_encoder("text encoder", saved or config.tmodel, weights=not saved))

    def save(self, folder: Path) -> None:
        self.architecture.save_pretrained(folder)

    def blocks(self) -> list[nn.Module]:
        return longest_stack(self.encoder)

    def forward(self, ids: Tensor, mask: Tensor, layout: Tensor | None = None) -> TowerOutput:
        if layout is not None:
            return self._packed(ids, mask, layout)
        if self.pooling == "padded_mean":
            padding = (0, self.max_length - ids.shape[1])
            ids = F.pad(ids, padding, value=self.architecture.pad_token_id or 0)
            mask = F.pad(mask, padding)
        ready_made = self.architecture.model_type in TAKE_ATTENTION_MASK
        attention_mask = mask[:, None, None] if ready_made else mask.long()
        with onednn_linears(self.encoder):
            output = self.encoder(input_ids=ids, attention_mask=attention_mask)
        tokens = output.last_hidden_state
        if self.pooling == "pooler":
            return TowerOutput(tokens, mask, output.pooler_output)
        if self.pooling == "padded_mean":
            return TowerOutput(tokens, mask, tokens.mean(1))
        return TowerOutput(tokens, mask, pool(tokens, mask, self.pooling))

    def _packed(self, ids: Tensor, mask: Tensor, layout: Tensor) -> TowerOutput:
        if self.row_width is None:
            rows, visible = pack(self.encoder.embeddings(input_ids=ids), layout)
        else:
            rows, visible = self._pack_then_embed(ids, layout)
        encoded = self.encoder.encoder(rows, attention_mask=visible).last_hidden_state
        tokens = unpack(encoded, layout, *ids.shape)
        if self.pooling == "pooler":
            return TowerOutput(tokens, mask, self.encoder.pooler(tokens))
        return TowerOutput(tokens, mask, pool(tokens, mask, self.pooling))

    def _pack_then_embed(self, ids: Tensor, layout: Tensor) -> tuple[Tensor, Tensor]:
        """Embed only the packed tokens. For fixed shapes, `ids` is mostly padding."""
        if self.architecture.model_type == "bert":
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        else:
            # RoBERTa's family counts on from its padding's id, and passes over padding.
            counted = ids != self.architecture.pad_token_id
            positions = counted.cumsum(1) * counted + self.architecture.pad_token_id
        packed, visible = pack(torch.stack([ids, positions], 2), layout)
        own_ids, positions = packed.unbind(2)
        rows = self.encoder.embeddings(
            input_ids=own_ids, position_ids=positions, token_type_ids=torch.zeros_like(own_ids)
        )
        return rows, visible


def _pooling(config: ModelConfig, architecture: Any) -> str:
    from transformers.models.auto import modeling_auto as kinds

    family = architecture.model_type
    causal = (
        family in kinds.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and family not in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not architecture.is_encoder_decoder
    )
    if causal:
        require_causal_pooling(config)
    if config.text_pooling != "auto":
        return config.text_pooling
    if split_revision(config.tmodel)[0] in POOLER_BY_DEFAULT:
        return "pooler"
    return "last" if causal else "mean"

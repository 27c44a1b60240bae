"""Text towers that wrap a Hugging Face encoder."""

import logging
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.huggingface import ALIASES, fetching
from open_clap.towers.base import Tower, TowerOutput, masked_mean

log = logging.getLogger(__name__)

POOLER_BY_DEFAULT = {ALIASES["roberta"], ALIASES["bert"]}
# Given a plain padding mask, transformers reads it on the host to see if it can be left out.
# These families take a ready-made one instead, so the host does not wait for the device.
TAKE_ATTENTION_MASK = {"bart", "bert", "distilbert", "roberta", "xlm-roberta"}


class HuggingFaceText(Tower):
    def __init__(self, config: ModelConfig, model: Any) -> None:
        """Wrap a transformers model. Of an encoder-decoder, only the encoder is kept."""
        super().__init__()
        self.architecture = model.config
        self.encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        self.dim = model.config.hidden_size
        self.pooling = config.text_pooling
        if self.pooling == "auto":
            name = ALIASES.get(config.tmodel, config.tmodel)
            self.pooling = "pooler" if name in POOLER_BY_DEFAULT else "mean"

        has_pooler = getattr(self.encoder, "pooler", None) is not None
        if self.pooling == "pooler" and not has_pooler:
            raise InputError(f"{config.tmodel} has no pooler: use --text-pooling mean or cls")
        # Every trainable parameter must get a gradient at every step.
        if self.pooling != "pooler" and has_pooler:
            self.encoder.pooler = None
        if hasattr(self.encoder, "layerdrop"):
            self.encoder.layerdrop = 0.0
        self.train()

    @classmethod
    def download(cls, config: ModelConfig) -> Self:
        """Start from the published weights of `config.tmodel`."""
        from transformers import AutoModel

        with fetching("text encoder", config.tmodel) as name:
            model, report = AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
        # RoBERTa is published without its pooler.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            log.warning("%s lacks weights, which start random: %s", name, ", ".join(missing))
        return cls(config, model)

    @classmethod
    def from_architecture(cls, config: ModelConfig, folder: Path) -> Self:
        """Build, with random weights, the encoder that `architecture.save_pretrained` wrote."""
        from transformers import AutoConfig, AutoModel

        with fetching("text encoder", str(folder)) as name:
            architecture = AutoConfig.from_pretrained(name, trust_remote_code=False)
            return cls(config, AutoModel.from_config(architecture, dtype=torch.float32))

    def blocks(self) -> list[nn.Module]:
        stacks = (module for module in self.encoder.modules() if isinstance(module, nn.ModuleList))
        return list(max(stacks, key=len, default=[]))

    def forward(self, ids: Tensor, mask: Tensor) -> TowerOutput:
        ready_made = self.architecture.model_type in TAKE_ATTENTION_MASK
        attention_mask = mask[:, None, None] if ready_made else mask.long()
        output = self.encoder(input_ids=ids, attention_mask=attention_mask)
        tokens = output.last_hidden_state
        if self.pooling == "pooler":
            return TowerOutput(tokens, mask, output.pooler_output)
        pooled = tokens[:, 0] if self.pooling == "cls" else masked_mean(tokens, mask)
        return TowerOutput(tokens, mask, pooled)

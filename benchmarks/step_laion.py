"""LAION-CLAP as its published recipe runs: float32, Adam, captions padded to 77 tokens.

Runs in its own environment.
"""

import math
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from benchmarks.random_roberta import PAD, roberta_base
from benchmarks.workload import Step, Workload, serve

TOKENS = 77


def build(workload: Workload) -> Step:
    # It has a package named `training` too, and reads the command line when it is imported.
    sys.path.remove(str(Path.cwd()))
    del sys.argv[1:]
    # It would download three tokenizers and RoBERTa's weights, none of which change its speed.
    roberta = transformers.RobertaModel(roberta_base())
    with (
        patch.object(transformers.PreTrainedTokenizerBase, "from_pretrained"),
        patch.object(transformers.RobertaModel, "from_pretrained", return_value=roberta),
    ):
        from laion_clap.clap_module import ClipLoss, create_model

        model, _ = create_model("HTSAT-tiny", "roberta", precision="fp32", device=workload.device)
    model.train()
    # As its trainer sets it.
    torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    contrastive_loss = ClipLoss(cache_labels=True)
    longer = torch.zeros(len(workload.waveform), 1, dtype=torch.bool, device=workload.device)
    audio = {"waveform": workload.waveform, "longer": longer}
    padded = (F.pad(ids, (0, TOKENS - ids.shape[1]), value=PAD) for ids in workload.captions)
    texts = [{"input_ids": ids, "attention_mask": (ids != PAD).long()} for ids in padded]

    def step(number: int) -> Tensor:
        optimizer.zero_grad()
        heard, read, _, _, scale, _ = model(audio, texts[number], workload.device)
        loss = contrastive_loss(audio_features=heard, text_features=read, logit_scale_a=scale)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.logit_scale_a.clamp_(0, math.log(100))
        return loss

    return step


if __name__ == "__main__":
    serve(build)

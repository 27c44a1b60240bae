"""open_clip at its best settings, through its public interface. Runs in its own environment."""

import math
from tempfile import TemporaryDirectory

import open_clip
import torch
from torch import Tensor

from benchmarks.random_roberta import roberta_base
from benchmarks.workload import Step, Workload, serve

MODEL = "CLAP-HTSAT-tiny-Roberta-base"


def build(workload: Workload) -> Step:
    with TemporaryDirectory() as folder:
        roberta_base().save_pretrained(folder)
        text = open_clip.get_model_config(MODEL)["text_cfg"]
        text |= {"hf_model_name": folder, "hf_model_pretrained": False, "variable_text": True}
        model = open_clip.create_model(
            MODEL, device=workload.device, pretrained_text=False, output_dict=True, text_cfg=text
        ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    forward = torch.compile(model) if workload.flags == "--compile" else model
    contrastive_loss = open_clip.ClipLoss(cache_labels=True)
    longer = torch.zeros(len(workload.waveform), dtype=torch.bool, device=workload.device)
    audio = {"waveform": workload.waveform, "longer": longer}

    def step(number: int) -> Tensor:
        with torch.autocast(workload.device.type, torch.bfloat16, workload.precision == "bf16"):
            out = forward(audio, workload.captions[number])
            loss = contrastive_loss(out["audio_features"], out["text_features"], out["logit_scale"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(100))
        return loss

    return step


if __name__ == "__main__":
    serve(build)

"""The model card that goes with an export."""

import hashlib
import html
import json
import re
from contextlib import suppress
from pathlib import Path

import open_clap
from open_clap.config import DEFAULT_PROMPT
from open_clap.messages import printable, public_name
from open_clap.model import CLAP

CARD = """---
pipeline_tag: feature-extraction
tags: [clap, audio, zero-shot-audio-classification]
---

# CLAP: {amodel} + {tmodel}

A contrastive audio-text model: a sound and its description have a high cosine.
Exported by open_clap {version}{origin}.

| | |
|---|---|
| Parameters | {millions:.1f} M |
| Embedding | {config.embed_dim} numbers; multiply cosines by {scale:.2f} for logits |
| Clips | {front.clip_seconds:g} s of mono at {front.sample_rate} Hz; shorter ones are filled by \
`{front.data_filling}` |
| Feature fusion | {fusion} |
| Captions | Up to {config.text_max_length} tokens |
| Prompts for labels | {prompts} |
{start}
## Use

{usage}{results}
## Files

| File | SHA-256 |
|---|---|
{files}
## Data and licence

The weights are bound by the terms of the data, and of any weights, that they were trained from.
State those here before you share this model.
"""


def model_card(model: CLAP, folder: Path, usage: str, source: str | None) -> str:
    """Describe the files in `folder`. `source` is what the model was loaded from."""
    config, notes = model.config, model.notes
    start = {"Base model": notes.base_model, "LoRA rank, merged": notes.lora_rank}
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return CARD.format(
        config=config,
        front=config.front_end,
        amodel=_public(config.amodel),
        tmodel=_public(config.tmodel),
        version=open_clap.__version__,
        origin=f" from {_public(source)}" if source else "",
        millions=sum(parameter.numel() for parameter in model.parameters()) / 1e6,
        scale=model.logit_scale_a.detach().exp().item(),
        fusion=config.fusion or "None",
        prompts="<br>".join(map(_text, notes.prompts or [DEFAULT_PROMPT])),
        start="".join(f"| {key} | {_text(str(one))} |\n" for key, one in start.items() if one),
        usage=usage,
        results=_results(Path(source) / "results.jsonl") if source else "",
        files="".join(f"| `{path.relative_to(folder)}` | `{_sha256(path)}` |\n" for path in files),
    )


def _results(path: Path) -> str:
    """A run's last evaluation, if it has one."""
    with suppress(OSError, IndexError, ValueError):
        last = json.loads(path.read_bytes().splitlines()[-1])
        rows = (f"| {_text(key)} | {last[key]:.4g} |\n" for key in last if "/" in key)
        head = f"\n## Evaluation at step {last['step']}\n\n| Metric | Value |\n|---|---|\n"
        return head + "".join(rows)
    return ""


def _public(name: str) -> str:
    return _text(public_name(name))


def _text(text: str) -> str:
    return re.sub(r"[\\`*\[\]|]", r"\\\g<0>", html.escape(printable(text), quote=False))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

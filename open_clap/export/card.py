"""Write the model card that goes with an export, from the model's history."""

import hashlib
import html
import re
from pathlib import Path

import open_clap
from open_clap.config import DEFAULT_PROMPT, ELIDED, History, Stage
from open_clap.io.urls import without_secrets
from open_clap.messages import printable
from open_clap.model import CLAP
from open_clap.plugins import is_plugin
from open_clap.weights.history import BLEND, MOVED, SCORES, TRAINING, shared_name

CARD = """---
{front_matter}
---

# CLAP: {amodel} + {tmodel}

A contrastive audio-text model: a sound and its description have a high cosine.
Exported by open_clap {version}{origin}.

| | |
|---|---|
| Parameters | {millions:.1f} M |
| Embedding | {config.embed_dim} numbers; multiply cosines by {scale:.2f}{bias} for logits |
| Clips | {front.clip_seconds:g} s of mono at {front.sample_rate} Hz; shorter ones are filled by \
`{front.data_filling}` |
| Feature fusion | {fusion} |
| Frame head | {head} |
| Captions | Up to {config.text_max_length} tokens |
| Prompts for labels | {prompts} |

## Scores

{scores}
## How the weights were made
{stages}
## Use

{usage}{code}
## Files

| File | SHA-256 |
|---|---|
{files}
## Licence

{licence} They are also bound by the terms of the data, and of any weights, that they were
made from.
"""
UNSCORED = "These weights have not been scored.\n"
OWN_CODE = """
A tower is its author's own code, which is not among these files. Put {files} in this
folder or in the working folder, and load the model with `open_clap.load(folder, trust_code=True)`.
"""


def model_card(
    model: CLAP, folder: Path, format: str, usage: str, source: str | None, license: str | None
) -> str:
    """Describe the files in `folder`, which hold `model`. Its history must be attached."""
    config, history, bias = model.config, model.history, model.logit_bias
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    towers = (config.amodel, config.tmodel) if format != "onnx" else ()
    code = {_tower(name).rpartition(":")[0] for name in towers if is_plugin(name)}
    origin = shared_name(source) if source else history.name
    return CARD.format(
        front_matter=_front_matter(history, format, license),
        config=config,
        front=config.front_end,
        amodel=_tower(config.amodel),
        tmodel=_tower(config.tmodel),
        version=open_clap.__version__,
        origin=f" from {_text(origin)}" if origin else "",
        millions=sum(parameter.numel() for parameter in model.parameters()) / 1e6,
        scale=model.logit_scale_a.detach().exp().item(),
        bias="" if bias is None else f" and add {bias.item():.4f}",
        fusion=config.fusion or "None",
        head="Yes" if config.frame_head else "None",
        prompts="<br>".join(map(_text, model.notes.prompts or [DEFAULT_PROMPT])),
        scores=_scores(history.stages[-1]),
        stages="".join(_stage(number, one) for number, one in enumerate(history.stages, 1)),
        usage=usage,
        code=OWN_CODE.format(files=" and ".join(sorted(code))) if code else "",
        files="".join(f"| `{path.relative_to(folder)}` | `{_sha256(path)}` |\n" for path in files),
        licence=f"The weights are under the licence `{license}`."
        if license
        else "No licence has been given for these weights.",
    )


def _front_matter(history: History, format: str, license: str | None) -> str:
    """Make the Hub's metadata, where a base model or a data set must be a name on the Hub."""
    from huggingface_hub import ModelCardData

    kinds = {stage.kind for stage in history.stages} if history.hub_models else set()
    relation = "merge" if BLEND in kinds else "finetune" if TRAINING in kinds else None
    return ModelCardData(
        base_model=[*history.hub_models] or None,
        base_model_relation=relation,
        datasets=[*history.hub_datasets] or None,
        library_name={"laion": "laion_clap"}.get(format, format),
        license=license or "unknown",
        pipeline_tag="feature-extraction",
        tags=["clap", "audio", "zero-shot-audio-classification"],
    ).to_yaml()


def _scores(last: Stage) -> str:
    rows = [["Set and metric", "Clips", "These weights", "Starting weights"]]
    for key, value in last.scores.items():
        name, _, metric = key.rpartition("/")
        if metric in SCORES:
            clips = f"{last.scores.get(f'{name}/num_samples', 0):.0f}"
            if shared := last.scores.get(f"{name}/num_shared"):
                clips += f", of which {shared:.0f} were trained on"
            start = f"{last.start_scores[key]:.4g}" if key in last.start_scores else "Not scored"
            rows.append([key, clips, f"{value:.4g}", start])
    table = _table([row[: 4 if last.start_scores else 3] for row in rows]) if rows[1:] else UNSCORED
    return table + (f"\n{MOVED}: {_text(last.facts[MOVED])}.\n" if MOVED in last.facts else "")


def _stage(number: int, stage: Stage) -> str:
    rows = [["", ""], *map(list, stage.facts.items())]
    return f"\n### {number}. {_text(stage.kind)}\n\n{_table(rows)}"


def _table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(map(_text, row))} |\n" for row in rows)
    return head + "|---" * len(rows[0]) + "|\n" + "".join(body)


def _tower(name: str) -> str:
    return _text(name.removeprefix(ELIDED))


def _text(text: str) -> str:
    """Spell text so that Markdown shows it as it is, with no secret, link, formula or markup."""
    markup = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(markup, r"\\\g<0>", html.escape(printable(without_secrets(text)), quote=False))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Export to ONNX: one graph for each tower, from samples or token ids to unit embeddings."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.utils.parametrize import register_parametrization

from open_clap.audio.fit import central_views
from open_clap.config import fill_prompts
from open_clap.errors import InputError
from open_clap.export.refusal import refuse_unless
from open_clap.inference import embed_labels
from open_clap.messages import first_line
from open_clap.model import CLAP
from open_clap.towers.tokenizer import ByteTokenizer
from open_clap.weights.folder import NOTES_KEY, pack_notes
from open_clap.weights.onnx_import import DESCRIPTION_FILE, FORMAT_VERSION, LABELS_FILE

MIN_COSINE = 0.9999

# Smaller tensors save next to nothing, and the exporter would turn them back into floats.
LEAST_QUANTIZED = 8193

USAGE = """Each graph gives float32 embeddings (batch, {dim}) of unit length.

| File | Input | Type and shape | Content |
|---|---|---|---|
| `audio.onnx` | `waveform` | float32 (batch, {samples}{or_more}) | Mono at {rate} Hz; fill a \
short clip by `{filling}`, then with zeros. {long} |
{lengths}{text}{frames}"""
TEXT = """| `text.onnx` | `input_ids` | int64 (batch, tokens) | {tokens}; at most {max_length} |
| | `attention_mask` | int64 (batch, tokens) | 1 at tokens, 0 at the padding after them |

```python
import onnxruntime

session = onnxruntime.InferenceSession("text.onnx")
(embeddings,) = session.run(None, {{"input_ids": ids, "attention_mask": mask}})
```
"""
LABELS = """
`labels.json` has an embedding for each label, and the factor from cosines to logits.

```python
import json
import numpy as np
import onnxruntime

known = json.load(open("labels.json"))
(audio,) = onnxruntime.InferenceSession("audio.onnx").run(None, inputs)
logits = known["logit_scale"] * audio @ np.array(known["embeddings"]).T
print([known["labels"][best] for best in logits.argmax(1)])
```
"""
LENGTHS = "| | `lengths` | int64 (batch) | Each clip's samples before those zeros |\n"
FUSED = "Give a long one whole and with no padding: the graph fuses it."
UNFUSED = "For a long one, take the normalised mean over clips that cover it."
FRAMES = """
`frames.onnx` takes `waveform` (batch, {samples}) and `lengths` (batch), each clip's samples before
its zeros. It gives `frames_embeds` (batch, frames, {dim} + 1), ten frames a second. A frame's logit
for a phrase is `frames_embeds[..., :-1] @ text_embeds.T + frames_embeds[..., -1:]`.
"""
PARTS = {
    "audio": "the audio tower",
    "text": "the text tower",
    "frames": "the frame head (which --drop-head leaves out)",
}

Inputs = dict[str, Tensor]


class _Graph(nn.Module):
    def __init__(self, model: CLAP, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: Inputs) -> Tensor:
        return self.function(self.model, **inputs)


class _Int8(nn.Module):
    """Holds a weight as 8-bit steps, with a scale for each output channel."""

    def forward(self, steps: Tensor, scales: Tensor) -> Tensor:
        return steps.float() * scales

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        peaks = weight.abs().amax([*range(1, weight.ndim)], keepdim=True)
        scales = peaks.clamp(min=torch.finfo().eps) / 127
        return (weight / scales).round().to(torch.int8), scales


def quantized(model: CLAP) -> CLAP:
    """Copy a model, with its matrices and kernels in 8 bits.

    Activations stay float32. So there is nothing to calibrate, the front end keeps its range, and
    a clip's embedding does not depend on its batch.
    """
    model = deepcopy(model).requires_grad_(False)
    for module in [*model.modules()]:
        for name, weight in [*module.named_parameters(recurse=False)]:
            if weight.ndim > 1 and weight.numel() >= LEAST_QUANTIZED:
                register_parametrization(module, name, _Int8())
    return model


def write_onnx(model: CLAP, folder: Path, int8: bool = False, labels: Sequence[str] = ()) -> str:
    """Write the graphs. With `labels`, their embeddings take the place of the text tower."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"exporting to ONNX needs: pip install {' '.join(missing)}")
    config, front_end = model.config, model.config.front_end
    about = {
        "format_version": FORMAT_VERSION,
        "config": asdict(config),
        NOTES_KEY: pack_notes(model),
    }
    about["log_scale"] = model.logit_scale_a.item()
    (folder / DESCRIPTION_FILE).write_text(json.dumps(about, indent=2) + "\n")
    if labels:
        _write_labels(model, labels, folder / LABELS_FILE)
    model = quantized(model) if int8 else model
    batch, samples = Dim("batch"), front_end.clip_samples
    with_lengths = model.audio_tower.reads_lengths
    clips = [_audio_inputs(rows, samples, with_lengths) for rows in (2, 3)]
    if config.fusion:
        long = [_audio_inputs(2, size, with_lengths) for size in (2 * samples, 7 * samples // 2)]
        axes = {0: batch, 1: Dim("samples", min=samples)}
        _export(model, _encode_fused, [*long, clips[1]], axes, folder / "audio.onnx")
    else:
        _export(model, CLAP.encode_audio, clips, {0: batch}, folder / "audio.onnx")
    if config.frame_head:
        clips = [_audio_inputs(rows, samples, True) for rows in (2, 3)]
        _export(model, _encode_frames, clips, {0: batch}, folder / "frames.onnx")
    return USAGE.format(
        text=LABELS if labels else _write_text_side(model, folder),
        dim=config.embed_dim,
        samples=samples,
        or_more=" or more" if config.fusion else "",
        long=FUSED if config.fusion else UNFUSED,
        frames=FRAMES.format(samples=samples, dim=config.embed_dim) if config.frame_head else "",
        rate=front_end.sample_rate,
        filling=front_end.data_filling,
        lengths=LENGTHS if with_lengths else "",
    )


def _write_text_side(model: CLAP, folder: Path) -> str:
    texts, most = [_text_inputs(model, rows) for rows in (2, 3)], model.config.text_max_length
    axes = {0: Dim("batch"), 1: Dim("tokens", max=most)}
    _export(model, _encode_text, texts, axes, folder / "text.onnx")
    model.tokenizer.save(folder / "tokenizer")
    tokens = "From the Hugging Face tokenizer in `tokenizer/`"
    if isinstance(model.tokenizer, ByteTokenizer):
        tokens = f"{ByteTokenizer.START}, the UTF-8 bytes, then {ByteTokenizer.END}"
    return TEXT.format(tokens=tokens, max_length=most)


def _write_labels(model: CLAP, labels: Sequence[str], path: Path) -> None:
    """Write each label's embedding, and those of the prompts that it is the mean of."""
    means = embed_labels(model, labels, ())
    texts = [text for label in means for text in fill_prompts(model.notes.prompts, label)]
    known = {
        "labels": [*means],
        "logit_scale": model.logit_scale_a.exp().item(),
        "embeddings": [row.tolist() for row in means.values()],
        "texts": dict(zip(texts, model.embed_text(texts).tolist(), strict=True)),
    }
    path.write_text(json.dumps(known) + "\n")


def _encode_text(model: CLAP, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    return model.encode_text(input_ids, attention_mask.bool())


def _encode_fused(model: CLAP, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
    front_end = model.config.front_end
    views = central_views(waveform, front_end)
    if lengths is None:
        lengths = torch.full(waveform.shape[:1], waveform.shape[1])
    return model.encode_audio(waveform[:, : front_end.clip_samples], lengths, views)


def _encode_frames(model: CLAP, waveform: Tensor, lengths: Tensor) -> Tensor:
    embeddings, biases, scale = model.encode_frames(waveform, lengths)
    return torch.cat([scale * embeddings, biases], 2)


def _audio_inputs(batch: int, samples: int, with_lengths: bool) -> Inputs:
    lengths = samples // torch.arange(1, batch + 1)
    noise = 0.1 * torch.randn(batch, samples, generator=torch.Generator().manual_seed(0))
    inputs = {"waveform": noise * (torch.arange(samples) < lengths[:, None])}
    return inputs | {"lengths": lengths} if with_lengths else inputs


def _text_inputs(model: CLAP, batch: int) -> Inputs:
    ids, mask = model.tokenizer(["a dog barks" + " again" * count for count in range(batch)])
    return {"input_ids": ids, "attention_mask": mask.long()}


@torch.no_grad()
def _export(
    model: CLAP,
    function: Callable[..., Tensor],
    examples: list[Inputs],
    axes: dict[int, Any],
    path: Path,
) -> None:
    """Write one graph by tracing the first example, then check it on the others."""
    import onnxruntime

    graph, inputs = _Graph(model, function).eval(), examples[0]
    part = PARTS[path.stem]
    shapes = {name: {0: axes[0]} if one.ndim == 1 else axes for name, one in inputs.items()}
    # The exporter's notes are about its own workings.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=[f"{path.stem}_embeds"],
                dynamic_shapes={"inputs": shapes},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise InputError(f"the onnx format cannot hold {part}: {reason}") from error
    assert program
    _forget_origins(program.model)
    program.save(path)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    # Where the code takes a size as a plain number, the exporter fixes it and says nothing.
    is_free = all(isinstance(one.shape[0], str) for one in session.get_inputs())
    refuse_unless("onnx", {f"{part} to take any batch: use x.shape[0], not len(x)": is_free})
    for inputs in examples[1:]:
        (found,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        cosine = torch.cosine_similarity(graph(inputs), torch.from_numpy(found), -1).min().item()
        need = f"{part} to agree under onnxruntime, but the cosine is {cosine:.5f}"
        refuse_unless("onnx", {need: cosine >= MIN_COSINE})


def _forget_origins(model: Any) -> None:
    """Remove the exporter's notes on where each node came from: paths, and lines of source."""
    graphs = [*model.graphs(), *model.functions.values()]
    nodes = [node for graph in graphs for node in graph]
    values = [one for graph in graphs for one in graph.inputs]
    values += [one for node in nodes for one in (*node.inputs, *node.outputs) if one is not None]
    for part in (model, *graphs, *nodes, *values):
        part.metadata_props.clear()
        part.doc_string = None

"""Export to ONNX: one graph for each tower, from samples or token ids to unit embeddings."""

import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from open_clap.audio.fit import central_views
from open_clap.errors import InputError
from open_clap.export.refusal import refuse_unless
from open_clap.messages import first_line
from open_clap.model import CLAP
from open_clap.towers.tokenizer import ByteTokenizer

MIN_COSINE = 0.9999

USAGE = """The graphs give `audio_embeds` and `text_embeds`, float32 (batch, {dim}), unit rows.

| File | Input | Type and shape | Content |
|---|---|---|---|
| `audio.onnx` | `waveform` | float32 (batch, {samples}{or_more}) | Mono at {rate} Hz; fill a \
short clip by `{filling}`, then with zeros. {long} |
{lengths}| `text.onnx` | `input_ids` | int64 (batch, tokens) | {tokens}; at most {max_length} |
| | `attention_mask` | int64 (batch, tokens) | 1 at tokens, 0 at the padding after them |

```python
import onnxruntime

session = onnxruntime.InferenceSession("text.onnx")
(embeddings,) = session.run(None, {{"input_ids": ids, "attention_mask": mask}})
```
{frames}"""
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


def write_onnx(model: CLAP, folder: Path) -> str:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"exporting to ONNX needs: pip install {' '.join(missing)}")
    config, front_end = model.config, model.config.front_end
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
    texts = [_text_inputs(model, rows) for rows in (2, 3)]
    axes = {0: batch, 1: Dim("tokens", max=config.text_max_length)}
    _export(model, _encode_text, texts, axes, folder / "text.onnx")
    model.tokenizer.save(folder / "tokenizer")
    return USAGE.format(
        dim=config.embed_dim,
        samples=samples,
        or_more=" or more" if config.fusion else "",
        long=FUSED if config.fusion else UNFUSED,
        frames=FRAMES.format(samples=samples, dim=config.embed_dim) if config.frame_head else "",
        rate=front_end.sample_rate,
        filling=front_end.data_filling,
        lengths=LENGTHS if with_lengths else "",
        tokens=f"{ByteTokenizer.START}, the UTF-8 bytes, then {ByteTokenizer.END}"
        if isinstance(model.tokenizer, ByteTokenizer)
        else "From the Hugging Face tokenizer in `tokenizer/`",
        max_length=config.text_max_length,
    )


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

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

from open_clap.errors import InputError
from open_clap.export.refusal import refuse_unless
from open_clap.messages import first_line
from open_clap.model import CLAP
from open_clap.towers.tokenizer import ByteTokenizer

MIN_COSINE = 0.9999

USAGE = """The graphs give `audio_embeds` and `text_embeds`, float32 (batch, {dim}), unit rows.

| File | Input | Type and shape | Content |
|---|---|---|---|
| `audio.onnx` | `waveform` | float32 (batch, {samples}) | Mono at {rate} Hz; fill a short clip \
by `{filling}`, then with zeros, and crop a long one |
{lengths}| `text.onnx` | `input_ids` | int64 (batch, tokens) | {tokens}; at most {max_length} |
| | `attention_mask` | int64 (batch, tokens) | 1 at tokens, 0 at the padding after them |

```python
import onnxruntime

session = onnxruntime.InferenceSession("text.onnx")
(embeddings,) = session.run(None, {{"input_ids": ids, "attention_mask": mask}})
```
"""
LENGTHS = "| | `lengths` | int64 (batch) | Each clip's samples before those zeros |\n"


class _Graph(nn.Module):
    def __init__(self, model: CLAP, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.function(self.model, **inputs)


def write_onnx(model: CLAP, folder: Path) -> str:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"exporting to ONNX needs: pip install {' '.join(missing)}")
    config, front_end = model.config, model.config.front_end
    batch = Dim("batch")
    _export(model, CLAP.encode_audio, _audio_inputs, {0: batch}, folder / "audio.onnx")
    tokens = Dim("tokens", max=config.text_max_length)
    _export(model, _encode_text, _text_inputs, {0: batch, 1: tokens}, folder / "text.onnx")
    model.tokenizer.save(folder / "tokenizer")
    return USAGE.format(
        dim=config.embed_dim,
        samples=front_end.clip_samples,
        rate=front_end.sample_rate,
        filling=front_end.data_filling,
        lengths=LENGTHS if model.audio_tower.reads_lengths else "",
        tokens=f"{ByteTokenizer.START}, the UTF-8 bytes, then {ByteTokenizer.END}"
        if isinstance(model.tokenizer, ByteTokenizer)
        else "From the Hugging Face tokenizer in `tokenizer/`",
        max_length=config.text_max_length,
    )


def _encode_text(model: CLAP, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    return model.encode_text(input_ids, attention_mask.bool())


def _audio_inputs(model: CLAP, batch: int) -> dict[str, Tensor]:
    samples = model.config.front_end.clip_samples
    lengths = samples // torch.arange(1, batch + 1)
    noise = 0.1 * torch.randn(batch, samples, generator=torch.Generator().manual_seed(0))
    inputs = {"waveform": noise * (torch.arange(samples) < lengths[:, None])}
    return inputs | {"lengths": lengths} if model.audio_tower.reads_lengths else inputs


def _text_inputs(model: CLAP, batch: int) -> dict[str, Tensor]:
    ids, mask = model.tokenizer(["a dog barks" + " again" * count for count in range(batch)])
    return {"input_ids": ids, "attention_mask": mask.long()}


@torch.no_grad()
def _export(
    model: CLAP,
    function: Callable[..., Tensor],
    make_inputs: Callable[[CLAP, int], dict[str, Tensor]],
    axes: dict[int, Any],
    path: Path,
) -> None:
    """Write one graph, then check it on inputs of another shape than it was traced with."""
    import onnxruntime

    graph, inputs = _Graph(model, function).eval(), make_inputs(model, 2)
    # The exporter's notes are about its own workings.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=[f"{path.stem}_embeds"],
                dynamic_shapes={"inputs": dict.fromkeys(inputs, axes)},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise InputError(f"the onnx format cannot hold the {path.stem} tower: {reason}") from error
    assert program
    program.save(path)

    inputs = make_inputs(model, 3)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    cosine = (graph(inputs) * torch.from_numpy(found)).sum(1).min().item()
    need = f"the {path.stem} tower to agree under onnxruntime, but the cosine is {cosine:.5f}"
    refuse_unless("onnx", {need: cosine >= MIN_COSINE})

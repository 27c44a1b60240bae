"""Run an ONNX export as a `CLAP`, so that the commands score the very graphs that will ship."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.audio.fit import filled, stack_clips
from open_clap.config import FrontEndConfig, ModelConfig, flat_settings
from open_clap.errors import InputError
from open_clap.io.formats import parse_json, require_known_format
from open_clap.messages import first_line
from open_clap.model import CLAP
from open_clap.towers.base import AudioInput, AudioTower, Tower, TowerOutput, without_padding
from open_clap.towers.tokenizer import ByteTokenizer, Tokenizer, create_tokenizer
from open_clap.weights.folder import unpack_notes
from open_clap.weights.history import DAMAGE
from open_clap.weights.pretrained import OWN_LAYOUT, Pretrained

FORMAT_VERSION = 1
DESCRIPTION_FILE, LABELS_FILE = "open_clap.json", "labels.json"
# A fused graph takes a whole recording. One that is longer than this is cut into such parts.
LONGEST_FUSED_SECONDS = 60.0
LONGEST_LABEL_BYTES = 4096


def open_onnx(name: str, folder: Path) -> Pretrained:
    """Open the folder that `export --format onnx` wrote."""
    path = folder / DESCRIPTION_FILE
    try:
        about = parse_json(path.read_bytes())
        require_known_format(about["format_version"], FORMAT_VERSION, path)
        saved = about["config"]
        config = ModelConfig(front_end=FrontEndConfig(**saved.pop("front_end")), **saved)
        log_scale = float(about["log_scale"])
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"cannot read {path} ({error!r}): export the model again") from error
    # The graphs need none of the code of a user's own towers.
    towers: dict = {key: vars(config)[key].rpartition(":")[2] for key in ("amodel", "tmodel")}
    outer, notes = replace(config, frame_head=False, **towers), unpack_notes(about, name)
    if config.fusion:
        whole: dict = {"clip_seconds": max(LONGEST_FUSED_SECONDS, config.front_end.clip_seconds)}
        framing = replace(
            config.front_end, data_truncating="rand_trunc", data_filling="pad", **whole
        )
        outer = replace(outer, enable_fusion=False, fusion_type=None, front_end=framing)

    def run(wanted: ModelConfig) -> CLAP:
        if wanted != outer:
            raise InputError(f"the settings of {name} are fixed within its graphs")
        audio = AudioGraph(_Session(folder / "audio.onnx"), config)
        model = CLAP(outer, audio, *_text_side(folder, config))
        model.audio_projection, model.text_projection = nn.Sequential(), nn.Sequential()
        nn.init.constant_(model.logit_scale_a, log_scale)
        model.notes, model.history = notes["notes"], notes["history"]
        return model

    def refuse() -> Any:
        raise InputError(f"{name} is an ONNX export, which has no weights to start from")

    settings = flat_settings(outer)
    return Pretrained(
        name=name, settings=settings, layout=OWN_LAYOUT, read=refuse, run=run, **notes
    )


def _text_side(folder: Path, config: ModelConfig) -> tuple[Tower, Tokenizer]:
    if (graph := folder / "text.onnx").exists():
        tokenizer = create_tokenizer(config, folder / "tokenizer")
        return _TextGraph(_Session(graph), config.embed_dim), tokenizer
    try:
        about = parse_json((folder / LABELS_FILE).read_bytes())
        texts = {text: torch.tensor(row) for text, row in about["texts"].items()}
    except DAMAGE as error:
        raise InputError(f"cannot read {folder / LABELS_FILE}: {error!r}") from error
    return _ListedTexts(texts, config.embed_dim), ByteTokenizer(LONGEST_LABEL_BYTES)


class _Session(nn.Module):
    """One graph. Its file's hash stands for its weights, in the store and in results."""

    sha256: Tensor

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not find_spec("onnxruntime"):
            raise InputError("running an ONNX export needs: pip install onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(f"cannot run {path}: {first_line(error)}") from error
        self.register_buffer("sha256", torch.tensor([*digest], dtype=torch.uint8))
        self._names = [one.name for one in session.get_inputs()]
        self._run: Callable[..., Any] = partial(session.run, None)

    def forward(self, **inputs: Tensor) -> Tensor:
        (rows,) = self._run({name: inputs[name].cpu().numpy() for name in self._names})
        return torch.from_numpy(rows).to(self.sha256.device)


class AudioGraph(AudioTower):
    def __init__(self, session: _Session, config: ModelConfig) -> None:
        super().__init__(nn.Identity())
        self.session, self.framing, self.dim = session, config.front_end, config.embed_dim
        self.fixed_length = not config.fusion

    def forward(self, audio: AudioInput) -> TowerOutput:
        if self.fixed_length:
            return _output(self.session(waveform=audio.features, lengths=audio.lengths))
        clips = zip(audio.features.cpu(), audio.lengths.tolist(), strict=True)
        return _output(torch.cat([self._fused(clip[:length]) for clip, length in clips]))

    def _fused(self, samples: Tensor) -> Tensor:
        if (lacking := self.framing.clip_samples - len(samples)) > 0:
            (samples,), _, _ = stack_clips([filled(samples, self.framing)])
            lacking = self.framing.clip_samples - len(samples)
        waveform = nn.functional.pad(samples, (0, max(lacking, 0)))
        return self.session(waveform=waveform[None], lengths=torch.tensor([len(samples)]))


class _TextGraph(Tower):
    def __init__(self, session: _Session, dim: int) -> None:
        super().__init__()
        self.session, self.dim = session, dim

    def forward(self, ids: Tensor, mask: Tensor) -> TowerOutput:
        return _output(self.session(input_ids=ids, attention_mask=mask.long()))


class _ListedTexts(Tower):
    """Looks up the texts whose embeddings an export has in place of a text tower."""

    rows: Tensor

    def __init__(self, texts: dict[str, Tensor], dim: int) -> None:
        super().__init__()
        self.texts, self.dim = [*texts], dim
        self.register_buffer("rows", torch.stack([*texts.values()]))

    def forward(self, ids: Tensor, mask: Tensor) -> TowerOutput:
        rows = (row[kept][1:-1].tolist() for row, kept in zip(ids, mask, strict=True))
        wanted = [bytes(row).decode(errors="replace") for row in rows]
        if unknown := [text for text in wanted if text not in self.texts]:
            raise InputError(
                f"this export knows only the texts of its --labels, such as {self.texts[0]!r}, and "
                f"not {unknown[0]!r}: export it with that label and prompt, or without --labels"
            )
        return _output(self.rows[[*map(self.texts.index, wanted)]])


def _output(rows: Tensor) -> TowerOutput:
    return without_padding(rows[:, None], rows)

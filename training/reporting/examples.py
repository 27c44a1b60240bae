"""Choose the clips that a report shows, and encode them to be seen and heard."""

import base64
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.decode import resample
from open_clap.audio.logmel import LogMel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError
from open_clap.io.atomic import write_text
from training.data.clip_reader import ClipReader
from training.data.workers import Deadline
from training.evaluation.outcome import Retrieved
from training.evaluation.reports.details import clip_name
from training.evaluation.validation_set import ValidationSet

# ---- Pictures and sound, in the forms that a browser takes.

Picture = NDArray[np.uint8]
"""(height, width, 3)."""

MP3_RATE, MP3_BITS_PER_SECOND = 32000, 64000


def coloured(values: Tensor, low: float, high: float) -> Picture:
    """Colour values, dark at `low` and below, and bright at `high`."""
    from matplotlib import colormaps

    shares = ((values.float() - low) / max(high - low, 1e-9)).clamp(0, 1)
    return np.ascontiguousarray(colormaps["magma"](shares.numpy(), bytes=True)[..., :3])


def as_png(picture: Picture) -> bytes:
    from PIL import Image

    Image.fromarray(picture).save(file := io.BytesIO(), "png")
    return file.getvalue()


def as_mp3(waveform: Tensor, rate: int) -> bytes:
    import av

    samples = resample(waveform.contiguous().numpy(), rate, MP3_RATE)
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = MP3_RATE
    with av.open(file := io.BytesIO(), "w", format="mp3") as container:
        stream = container.add_stream("mp3", MP3_RATE, layout="mono", bit_rate=MP3_BITS_PER_SECOND)
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


# ---- The clips that an evaluation got most right and most wrong, and a picture of its
# similarities.

EACH_END, CAPTIONS_SHOWN = 3, 5
DB_SHOWN, PIXELS_PER_CELL = 80, 10


class Example(NamedTuple):
    """A clip, as a query for its captions."""

    title: str
    file: str
    captions: list[str]
    rank: float
    first: str
    """The caption that scored highest."""
    spectrogram: Picture
    waveform: Tensor | None
    """(samples,), unless the clip is stored as a spectrogram."""

    @property
    def description(self) -> str:
        own = (f"Caption: {caption}" for caption in self.captions)
        return "\n".join([self.file, *own, f"Rank {self.rank:g}; first came: {self.first}"])


class Showcase(NamedTuple):
    examples: list[Example]
    sample_rate: int
    heat_map: Picture
    cosines: tuple[float, float]
    """The lowest and the highest in the heat map."""


def showcase_of(data: ValidationSet, retrieved: Retrieved, front_end: FrontEndConfig) -> Showcase:
    figures, examples = retrieved.retrieval.queries["audio_to_text"], []
    ranks, scores = figures["rank"].tolist(), figures["best_score"].tolist()
    # The worst of equal ranks is the one that is surest of its wrong answer.
    order = sorted(range(len(ranks)), key=lambda row: (ranks[row], -scores[row]))
    worst = sorted(order[EACH_END:], key=lambda row: (-ranks[row], -scores[row]))
    reader = ClipReader(front_end, Deadline(data.embedder.loading.read_timeout)).unfilled
    for end, rows in (("best", order), ("worst", worst)):
        for place, row in enumerate(rows[:EACH_END], start=1):
            clip = retrieved.clips[row]
            with suppress(AudioError):
                examples.append(
                    Example(
                        f"{end}-{place}",
                        clip_name(data.source, clip),
                        [*data.annotations[clip].texts(data.prompts)[:CAPTIONS_SHOWN]],
                        ranks[row],
                        retrieved.captions[int(figures["best"][row])],
                        *seen_and_heard(reader.read(data.source.item(clip)).audio, front_end),
                    )
                )
    low, high = retrieved.sample.min().item(), retrieved.sample.max().item()
    cells = torch.kron(retrieved.sample, torch.ones(PIXELS_PER_CELL, PIXELS_PER_CELL))
    return Showcase(examples, front_end.sample_rate, coloured(cells, low, high), (low, high))


def store_showcases(
    path: Path, step: int, showcases: Mapping[str, Showcase], timelines: Mapping[str, Any]
) -> None:
    """Keep each set's latest for the report, beside those of the sets that were not evaluated."""
    stored = read_showcases(path)
    for name, (examples, rate, heat_map, cosines) in showcases.items():
        shown = [
            example._asdict()
            | {
                "spectrogram": as_text(as_png(example.spectrogram)),
                "waveform": None
                if example.waveform is None
                else as_text(as_mp3(example.waveform, rate)),
            }
            for example in examples
        ]
        picture = as_text(as_png(heat_map))
        stored[name] = {"step": step, "examples": shown, "heat_map": picture, "cosines": cosines}
        stored[name]["timelines"] = timelines.get(name, [])
    write_text(path, json.dumps(stored))


def read_showcases(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def seen_and_heard(audio: Tensor, front_end: FrontEndConfig) -> tuple[Picture, Tensor | None]:
    """Draw a waveform's or log-mels' spectrogram. Also return the waveform, if there is one."""
    log_mel, waveform = audio, None
    if audio.ndim == 1:
        lacking = max(0, front_end.fft_samples - len(audio))
        log_mel = LogMel(front_end)(F.pad(audio, (0, lacking))[None])[0]
        waveform = audio.clamp(-1, 1)
    top = log_mel.max().item()
    return coloured(log_mel.T.flip(0), top - DB_SHOWN, top), waveform

"""Embed and classify files, arrays and strings. These functions are methods of `CLAP`.

Whatever mode the model is in, they use no dropout, and leave its statistics alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.arrays import Audio, open_audio, split_audio
from open_clap.audio.fit import Clip, covering_clips, filled, stack_clips
from open_clap.audio.recording import Recording, read_ahead
from open_clap.config import FrontEndConfig, ModelConfig, TrainingNotes, fill_prompts, require_slots
from open_clap.errors import InputError
from open_clap.messages import bar
from open_clap.towers.tokenizer import Tokenizer

Key = TypeVar("Key")
Encode = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From the audio, lengths and views of a batch to a row for each clip."""

# A larger batch of clips makes a CPU no faster.
CLIPS_ON_CPU, CLIPS_ON_GPU, TEXTS = 4, 64, 64


class Encoder(Protocol):
    """What these functions need from a `CLAP`, which documents each part."""

    config: ModelConfig
    notes: TrainingNotes
    tokenizer: Tokenizer
    logit_scale_a: nn.Parameter

    @property
    def device(self) -> torch.device: ...

    def encode_clips(self, audio: Tensor, lengths: Tensor, views: Tensor | None) -> Tensor: ...

    def encode_text(self, ids: Tensor, mask: Tensor) -> Tensor: ...

    def audio_for_scoring(self, embeddings: Tensor) -> Tensor: ...

    def text_for_scoring(self, embeddings: Tensor) -> Tensor: ...


class Windows(NamedTuple):
    starts: Tensor
    """(windows,), in seconds."""
    embeddings: Tensor
    """(windows, dim), each row of unit length."""


def embed_audio(
    model: Encoder,
    audio: Audio | Iterable[Audio],
    *,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Embed recordings of any length, rate and number of channels.

    A long one is fused from four fixed views, or by a model without fusion is the mean of clips
    that cover it. Gradients flow if a tensor among the recordings requires them.

    Args:
        audio: a path, a file's bytes, an array or a tensor, or several of them.
        sample_rate: of the arrays and tensors, in Hz.
        progress: whether a long job shows a bar; by default, if standard error is a terminal.

    Returns:
        (recordings, dim), also for a single one, each row of unit length.
    """
    items, _ = split_audio(audio)
    with inferring(model, gradients=_needs_gradients(items)):
        recordings = open_recordings(model, items, sample_rate, progress)
        embedded = embed_recordings(model, enumerate(recordings), batch_size)
        return stack_rows(model, (row for _, row in embedded))


def embed_windows(
    model: Encoder,
    audio: Audio,
    *,
    window_seconds: float | None = None,
    hop_seconds: float | None = None,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Windows:
    """Embed one recording over time: each window as if it were a clip of its own.

    Windows start at 0 and go on until one reaches the end, which may cut it short.

    Args:
        window_seconds: at most the model's clip length, which is the default.
        hop_seconds: from one start to the next; by default a window.
    """
    framing = model.config.front_end
    window_seconds = framing.clip_seconds if window_seconds is None else window_seconds
    hop_seconds = window_seconds if hop_seconds is None else hop_seconds
    rate, (window, hop) = framing.sample_rate, window_samples(framing, window_seconds, hop_seconds)

    with inferring(model, gradients=_needs_gradients([audio])):
        recording = open_audio(audio, sample_rate, framing)
        starts = window_starts(recording.length, window, hop)
        spans = recording.spans((start, start + window) for start in bar(starts, "clip", progress))
        clips = enumerate(filled(span, framing) for span in spans)
        encoded = encode_in_batches(model, model.encode_clips, clips, batch_size)
        embeddings = stack_rows(model, (row for _, row in encoded))
    return Windows(torch.tensor(starts, dtype=torch.float64) / rate, embeddings)


def window_samples(
    framing: FrontEndConfig, window_seconds: float, hop_seconds: float
) -> tuple[int, int]:
    """Check a sliding window and its hop, and return them in samples."""
    rate, longest = framing.sample_rate, framing.clip_seconds
    if not 1 <= window_seconds * rate <= longest * rate:
        raise InputError(
            f"a window must be above 0 and at most {longest:g} s, got {window_seconds}"
        )
    if not 1 <= hop_seconds * rate < torch.inf:
        raise InputError(f"a hop must be above 0 s, got {hop_seconds}")
    return round(window_seconds * rate), round(hop_seconds * rate)


def window_starts(length: int, window: int, hop: int) -> range:
    """Place windows from sample 0 on, until one reaches the end."""
    return range(0, min(max(length - window, 0) + hop, length), hop)


def embed_text(
    model: Encoder,
    texts: str | Iterable[str],
    *,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Embed captions, each cut to the model's `text_max_length` tokens.

    Returns:
        (texts, dim), also for a single one, each row of unit length.
    """
    texts = strings(texts, "text")
    # By length, batches need little padding.
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    rows: dict[str, Tensor] = {}
    with inferring(model, gradients=False):
        for some in batched(bar(distinct, "text", progress), batch_size or TEXTS):
            tokens = (tensor.to(model.device) for tensor in model.tokenizer(some))
            rows.update(zip(some, model.encode_text(*tokens), strict=True))
    return stack_rows(model, (rows[text] for text in texts))


def classify(
    model: Encoder,
    audio: Audio | Iterable[Audio],
    labels: Iterable[str],
    *,
    prompt: str | Sequence[str] = (),
    cosines: bool = False,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Give each label its probability, at the logit scale that the model learned.

    Args:
        prompt: templates with {} for the label, whose embeddings are averaged. By default
            those that the model was trained with, or else "This is a sound of {}."
        cosines: give raw cosines instead, which do not depend on the other labels.

    Returns:
        A dict from label to score, best first; for several recordings, a list of such dicts.
    """
    classes = embed_labels(model, labels, prompt)
    items, single = split_audio(audio)
    embeddings = embed_audio(
        model, items, sample_rate=sample_rate, batch_size=batch_size, progress=progress
    )
    results = score_labels(model, embeddings, classes, cosines)
    return results[0] if single else results


def embed_labels(
    model: Encoder, labels: Iterable[str], prompt: str | Sequence[str]
) -> dict[str, Tensor]:
    """Embed each label as a (dim,) vector: the normalised mean over the prompts."""
    names, prompts = list(dict.fromkeys(strings(labels, "label"))), strings(prompt, "prompt")
    if not names:
        raise InputError("there are no labels to choose from")
    require_slots(prompts := prompts or [*model.notes.prompts])
    rows = embed_text(model, [text for name in names for text in fill_prompts(prompts, name)])
    means = F.normalize(rows.unflatten(0, (len(names), -1)).mean(1), dim=1)
    return dict(zip(names, means, strict=True))


@torch.no_grad()
def score_labels(
    model: Encoder, embeddings: Tensor, classes: dict[str, Tensor], cosines: bool
) -> list[dict[str, float]]:
    scores = similarities(model, embeddings, torch.stack(list(classes.values())))
    if not cosines:
        scores = (model.logit_scale_a.exp() * scores).softmax(1)
    return [best_first(classes, row) for row in scores]


def similarities(model: Encoder, audio: Tensor, text: Tensor) -> Tensor:
    """Score (clips, texts) from their embeddings: cosines, except under `clap_mlploss`."""
    with inferring(model, gradients=torch.is_grad_enabled()):
        return model.audio_for_scoring(audio) @ model.text_for_scoring(text).T


def best_first(labels: Iterable[str], scores: Tensor) -> dict[str, float]:
    pairs = zip(labels, scores.tolist(), strict=True)
    return dict(sorted(pairs, key=itemgetter(1), reverse=True))


def open_recordings(
    model: Encoder, items: Sequence[Audio], sample_rate: float | None, progress: bool | None
) -> Iterator[Recording]:
    opened = partial(open_audio, sample_rate=sample_rate, front_end=model.config.front_end)
    return (get() for get in read_ahead(opened, bar(items, "clip", progress), model.device))


def embed_recordings(
    model: Encoder, recordings: Iterable[tuple[Key, Recording]], batch_size: int | None = None
) -> Iterator[tuple[Key, Tensor]]:
    """Yield each recording's key and (dim,) embedding, in order. Call this within `inferring`."""
    for key, mean in mean_over_clips(model, model.encode_clips, recordings, batch_size):
        yield key, F.normalize(mean, dim=0)


def mean_over_clips(
    model: Encoder,
    encode: Encode,
    recordings: Iterable[tuple[Key, Recording]],
    batch_size: int | None,
) -> Iterator[tuple[Key, Tensor]]:
    """Yield each recording's key, and the mean of `encode`'s rows for the clips that cover it."""
    framing = model.config.front_end
    clips = (
        ((number, key), clip)
        for number, (key, recording) in enumerate(recordings)
        for clip in covering_clips(recording, framing)
    )
    for (_, key), rows in groupby(
        encode_in_batches(model, encode, clips, batch_size), key=itemgetter(0)
    ):
        yield key, torch.stack([row for _, row in rows]).mean(0)


@contextmanager
def inferring(model: Any, gradients: bool) -> Iterator[None]:
    """Put a model in evaluation mode, in which no batch can change a clip's result."""
    modes = {module: module.training for module in model.modules()}
    on_gpu = any(weight.is_cuda for weight in islice(model.parameters(), 1))
    model.eval()
    try:
        with torch.set_grad_enabled(gradients), _cudnn_for_inference() if on_gpu else nullcontext():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _cudnn_for_inference() -> Iterator[None]:
    """Run convolutions in full precision, and avoid cuDNN's attention, which plans each shape.

    The older `allow_tf32` cannot even be read once a caller has set an `fp32_precision`.
    """
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    precision, attends = convolutions.fp32_precision, torch.backends.cuda.cudnn_sdp_enabled()
    convolutions.fp32_precision = "ieee"
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        convolutions.fp32_precision = precision
        torch.backends.cuda.enable_cudnn_sdp(attends)


def stack_rows(model: Encoder, rows: Iterable[Tensor]) -> Tensor:
    """Stack rows into (rows, dim), also when there are none."""
    listed = list(rows)
    return (
        torch.stack(listed) if listed else torch.zeros(0, model.config.embed_dim).to(model.device)
    )


def encode_in_batches(
    model: Encoder, encode: Encode, clips: Iterable[tuple[Key, Clip]], batch_size: int | None
) -> Iterator[tuple[Key, Tensor]]:
    """Yield each clip's key with its row of `encode`, in order."""
    default = CLIPS_ON_CPU if model.device.type == "cpu" else CLIPS_ON_GPU
    for some in batched(clips, batch_size or default):
        waveform, lengths, views = stack_clips([clip for _, clip in some])
        views = None if views is None else views.to(model.device)
        rows = encode(waveform.to(model.device), lengths.to(model.device), views)
        yield from zip((key for key, _ in some), rows, strict=True)


def batched(items: Iterable[Key], size: int) -> Iterator[list[Key]]:
    if size < 1:
        raise InputError(f"the batch size must be positive, got {size}")
    rest = iter(items)
    while some := list(islice(rest, size)):
        yield some


def _needs_gradients(items: Iterable[Audio]) -> bool:
    wanted = any(isinstance(item, Tensor) and item.requires_grad for item in items)
    return wanted and torch.is_grad_enabled()


def strings(values: str | Iterable[str], what: str) -> list[str]:
    listed = [values] if isinstance(values, str) else list(values)
    for value in listed:
        if not isinstance(value, str):
            raise InputError(f"each {what} must be a string, got {value!r}")
    return listed

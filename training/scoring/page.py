"""Show a source's scores: their histogram, and a page on which to hear the worst pairs."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from open_clap.atomic import write_text
from open_clap.errors import AudioError
from open_clap.messages import valid_unicode
from training.data.clip_reader import ClipReader
from training.data.source import Item
from training.reporting.examples import seen_and_heard
from training.reporting.media import as_mp3, as_png, as_text
from training.reporting.page import template

BINS, WIDTH = 20, 40


def histogram(scores: np.ndarray) -> str:
    """Draw a bar for each range of scores, with the share that `clap_score>=` its start keeps."""
    counts, edges = np.histogram(scores, BINS)
    kept = counts[::-1].cumsum()[::-1] / len(scores)
    lines = [f"{'from':>7}  {'kept':>5}  {'pairs':>{max(5, len(str(counts.max())))}}"]
    for edge, share, count in zip(edges, kept, counts, strict=False):
        bar = "#" * -(-WIDTH * count // counts.max())
        lines.append(f"{edge:7.3f}  {share:5.0%}  {count:{len(lines[0]) - 16}}  {bar}".rstrip())
    return "\n".join(lines)


def write_page(
    path: Path,
    name: str,
    scores: np.ndarray,
    worst: Iterable[tuple[float, Item, str, str]],
    reader: ClipReader,
) -> None:
    """Write one file that needs no other. Each of `worst` is a score, a clip, its name and text."""
    pairs = []
    for score, item, file, caption in worst:
        with suppress(AudioError):
            picture, waveform = seen_and_heard(reader.read(item).audio, reader.front_end)
            rate = reader.front_end.sample_rate
            sound = None if waveform is None else as_text(as_mp3(waveform, rate))
            pairs.append((score, file, caption, as_text(as_png(picture)), sound))
    page = template("scores.html").render(name=name, histogram=histogram(scores), pairs=pairs)
    write_text(path, valid_unicode(page))

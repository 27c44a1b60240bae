"""Keep a training clip's events in step with its audio, through crops, filling and speed."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from torch import Tensor

from open_clap.audio.fit import Clip, filled
from open_clap.audio.frames import read_header
from open_clap.audio.recording import Recording
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError
from open_clap.events import Event, merge_events
from training.data.clip_reader import ClipReader
from training.data.source import LOG_MEL_SUFFIX, Item, Samples


def read_timed(reader: ClipReader, item: Item, place: float) -> tuple[Tensor, list[Event]]:
    """Read a crop of at most a clip, unfilled, with the events in it. `place` is in [0, 1).

    The crop is chosen before decoding, so that its start is known whatever the file's header says.
    """
    config, audio, start = reader.front_end, item.audio, 0.0
    if item.suffix == LOG_MEL_SUFFIX:
        raise AudioError(f"{item.id}: a clip with events needs its audio, and not log-mels")
    if isinstance(audio, Samples):
        first = int(place * max(len(audio.waveform) - config.clip_seconds * audio.rate, 0))
        start, audio = first / audio.rate, audio._replace(waveform=audio.waveform[first:])
    elif (spare := _seconds(reader, item) - config.clip_seconds) > 0:
        start = round(place * spare, 2)
        end = min(audio.start + start + config.clip_seconds, audio.end or float("inf"))
        # No other crop will be the same one.
        audio, reader = (
            replace(audio, start=audio.start + start, end=end),
            replace(reader, cache=None),
        )
    samples = reader.unfilled.read(item._replace(audio=audio), [0]).in_floats().audio
    events = item.annotations.events or ()
    return samples, within(events, start, len(samples) / config.sample_rate)


def fill_timed(
    samples: Tensor, events: Iterable[Event], config: FrontEndConfig
) -> tuple[Clip, list[Event]]:
    """Fill a clip as `data_filling` says. Where that repeats the audio, its events repeat too."""
    clip, rate, events = filled(samples, config), config.sample_rate, [*events]
    copies = (
        event
        for at in range(0, clip.length, len(samples))
        for event in within(events, -at / rate, clip.length / rate)
    )
    return clip, merge_events(copies)


def change_timed(
    samples: Tensor,
    events: Iterable[Event],
    effect: Callable[[Tensor], Tensor],
    config: FrontEndConfig,
) -> tuple[Clip, list[Event]]:
    """Apply an effect, which may change the speed. What then outlasts a clip is cut off."""
    changed = effect(samples)
    ratio, changed = len(changed) / len(samples), changed[: config.clip_samples]
    stretched = (one._replace(onset=ratio * one.onset, offset=ratio * one.offset) for one in events)
    return fill_timed(changed, within(stretched, 0, len(changed) / config.sample_rate), config)


def within(events: Iterable[Event], start: float, seconds: float) -> list[Event]:
    """Cut events to the `seconds` from `start` on, and count their times from there."""
    moved = (
        one._replace(onset=max(one.onset - start, 0), offset=min(one.offset - start, seconds))
        for one in events
    )
    return [one for one in moved if one.onset < one.offset]


def _seconds(reader: ClipReader, item: Item) -> float:
    """Return a file's length. One whose header does not say is decoded to find out."""
    audio, rate = item.audio, reader.front_end.sample_rate
    assert not isinstance(audio, Samples)
    in_time = partial(reader.deadline.run, name=audio.name)
    stated = in_time(partial(read_header, audio)).seconds
    return stated or in_time(partial(Recording.open, audio, rate)).length / rate

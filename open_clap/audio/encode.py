"""Write samples as an audio file, losing nothing."""

import io
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from open_clap.audio.decode import Waveform
from open_clap.audio.flac import FULL_SCALE

FLAC_LAYOUTS = {1: "mono", 2: "stereo"}


def to_16_bits(samples: Waveform) -> Waveform:
    steps = np.round(samples * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1)
    return steps / np.float32(FULL_SCALE)


def fits_flac(samples: Waveform) -> bool:
    """Whether 16-bit FLAC holds (samples, channels) exactly."""
    return samples.shape[1] in FLAC_LAYOUTS and np.array_equal(to_16_bits(samples), samples)


def encode_losslessly(samples: Waveform, rate: int) -> tuple[str, bytes]:
    """Return a suffix and a file for (samples, channels): FLAC if 16 bits will do, else WAV."""
    suffix = encode_chunks([samples], rate, file := io.BytesIO(), as_flac=fits_flac(samples))
    return suffix, file.getvalue()


def encode_chunks(chunks: Iterable[Waveform], rate: int, file: Any, as_flac: bool) -> str:
    """Write chunks (samples, channels) as 16-bit FLAC or as float WAV. Return the suffix."""
    import av

    first = next(rest := iter(chunks))
    layout = FLAC_LAYOUTS.get(first.shape[1], f"{first.shape[1]} channels")
    kind, codec, sample_format = ("flac", "flac", "s16") if as_flac else ("wav", "pcm_f32le", "flt")
    with av.open(file, "w", format=kind) as container:
        stream = container.add_stream(codec, rate, layout=layout, format=sample_format)
        assert isinstance(stream, av.AudioStream)
        for chunk in filter(len, chain([first], rest)):
            samples = (chunk * FULL_SCALE).astype(np.int16) if as_flac else chunk
            interleaved = np.ascontiguousarray(samples).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(interleaved, sample_format, layout)
            frame.sample_rate = rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return f".{kind}"

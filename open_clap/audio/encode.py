"""Write samples as an audio file, losing nothing."""

import io

import numpy as np

from open_clap.audio.decode import Waveform
from open_clap.audio.flac import FULL_SCALE

FLAC_LAYOUTS = {1: "mono", 2: "stereo"}


def to_16_bits(samples: Waveform) -> Waveform:
    steps = np.round(samples * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1)
    return steps / np.float32(FULL_SCALE)


def encode_losslessly(samples: Waveform, rate: int) -> tuple[str, bytes]:
    """Return a suffix and a file for (samples, channels): FLAC if 16 bits will do, else WAV."""
    import av

    channels = samples.shape[1]
    layout = FLAC_LAYOUTS.get(channels, f"{channels} channels")
    if channels in FLAC_LAYOUTS and np.array_equal(to_16_bits(samples), samples):
        kind, codec, sample_format = "flac", "flac", "s16"
        samples = (samples * FULL_SCALE).astype(np.int16)
    else:
        kind, codec, sample_format = "wav", "pcm_f32le", "flt"
    interleaved = np.ascontiguousarray(samples).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, sample_format, layout)
    frame.sample_rate = rate
    file = io.BytesIO()
    with av.open(file, "w", format=kind) as container:
        stream = container.add_stream(codec, rate, layout=layout, format=sample_format)
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return f".{kind}", file.getvalue()

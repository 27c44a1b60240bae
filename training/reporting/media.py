"""Pictures and sound, in the forms that a browser takes."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from open_clap.audio.decode import resample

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

"""Files to time things on."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.workload import caption_lengths
from open_clap.audio.encode import encode_losslessly, to_16_bits

RATE, SECONDS, DISTINCT = 48000, 10, 16


def write_clips(folder: Path, clips: int, letter_tokens: bool = False) -> list[Path]:
    """FLACs of filtered noise, which shrinks about as much as field recordings do, with captions.

    Args:
        letter_tokens: give the captions the workload's lengths, if each letter is a token.
    """
    folder.mkdir()
    torch.manual_seed(0)
    random, paths = np.random.RandomState(0), [folder / f"{clip}.flac" for clip in range(clips)]
    for clip, (path, tokens) in enumerate(zip(paths, caption_lengths(clips).tolist(), strict=True)):
        if clip < DISTINCT:
            noise = np.convolve(random.normal(0, 0.02, RATE * SECONDS), np.hanning(9), "same")
            path.write_bytes(encode_losslessly(to_16_bits(noise.astype("f"))[:, None], RATE)[1])
        else:
            path.symlink_to(paths[clip % DISTINCT].name)
        caption = f"Rain falls on roof number {clip} while a dog barks"
        path.with_suffix(".txt").write_text("a" * (tokens - 2) if letter_tokens else caption)
    return paths

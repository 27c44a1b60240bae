"""Score checkpoints on a set of `sequences`, in the same way for both trainers.

Prints a JSON list. This also runs in open_clip's environment, so it imports ours only when asked.
"""

import argparse
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor
from torch.nn import functional as F

RATE, AT_ONCE = 16000, 32
Pairs = list[tuple[np.ndarray, str]]


def read_pairs(folder: Path) -> Pairs:
    """Read a set's scenes and captions, shortest first, so that batches need little padding."""
    pairs = []
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as shard:
            files = [shard.extractfile(member).read() for member in shard]  # type: ignore[union-attr]
        for audio, caption in zip(files[::2], files[1::2], strict=True):
            pairs.append((soundfile.read(io.BytesIO(audio), dtype="float32")[0], caption.decode()))
    return sorted(pairs, key=lambda pair: len(pair[0]))


def by_open_clap(checkpoint: Path, pairs: Pairs) -> tuple[Tensor, Tensor]:
    import open_clap

    model, (scenes, captions) = open_clap.load(checkpoint), zip(*pairs, strict=True)
    audio = model.embed_audio(scenes, sample_rate=RATE, batch_size=AT_ONCE)
    return audio, model.embed_text(captions)


def by_open_clip(checkpoint: Path, pairs: Pairs) -> tuple[Tensor, Tensor]:
    import open_clip

    name = f"local-dir:{checkpoint.parents[2]}"
    model, _, transform = open_clip.create_model_and_transforms(name)
    open_clip.load_checkpoint(model.eval(), str(checkpoint))
    to_patches, tokenizer, audio, text = transform(), open_clip.get_tokenizer(name), [], []
    for start in range(0, len(pairs), AT_ONCE):
        scenes, captions = zip(*pairs[start : start + AT_ONCE], strict=True)
        rows = [to_patches((torch.from_numpy(scene)[None], RATE)) for scene in scenes]
        padded = torch.nn.utils.rnn.pad_sequence
        batch = {key: padded([row[key] for row in rows], batch_first=True) for key in rows[0]}
        audio.append(model.encode_audio(batch, normalize=True))
        text.append(model.encode_text(tokenizer([*captions]), normalize=True))
    return torch.cat(audio), torch.cat(text)


def recalls(audio: Tensor, text: Tensor) -> dict[str, float]:
    """Score text-to-audio retrieval, also by the first quarter of each embedding."""

    def ranks(dim: int) -> Tensor:
        cosines = F.normalize(text[:, :dim]) @ F.normalize(audio[:, :dim]).T
        return (~(cosines < cosines.diag()[:, None])).sum(1)

    whole, quarter = ranks(audio.shape[1]), ranks(audio.shape[1] // 4)
    found = {"R@1": whole <= 1, "R@10": whole <= 10, "quarter_R@10": quarter <= 10}
    return {name: hits.double().mean().item() for name, hits in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    flags = parser.parse_args()
    embed = by_open_clip if flags.checkpoints[0].suffix == ".pt" else by_open_clap
    pairs = read_pairs(flags.set)
    with torch.no_grad():
        print(json.dumps([recalls(*embed(path, pairs)) for path in flags.checkpoints]))

"""Embeddings by transformers' `ClapModel` and its processor."""

import numpy as np
import torch
from transformers import ClapModel, ClapProcessor

from open_clap.audio.decode import read_audio

CAPTIONS = ["rain", "A dog barks twice, far away, and then a café door slams", "so long " * 60]


def some_recordings(recordings):
    """Three short ones at two rates, and one of 16 seconds."""
    short = sorted((recordings / "esc10" / "audio").iterdir())[::120]
    return [*short, *(recordings / "formats" / name for name in ("pluck-pcm16.wav", "music.flac"))]


def cosines(one, other):
    return torch.cosine_similarity(torch.as_tensor(one), torch.as_tensor(other)).tolist()


class Reference:
    def __init__(self, folder):
        self.model, self.report = ClapModel.from_pretrained(folder, output_loading_info=True)
        self.processor = ClapProcessor.from_pretrained(folder)

    @torch.no_grad()
    def text(self, texts):
        tokens = self.processor.tokenizer(
            texts, padding=True, truncation=True, max_length=77, return_tensors="pt"
        )
        return self.model.get_text_features(**tokens).pooler_output

    @torch.no_grad()
    def audio(self, paths, monkeypatch):
        """With each crop in the middle of its third, and only long clips marked as long."""
        monkeypatch.setattr(np.random, "choice", lambda starts: starts[len(starts) // 2])
        extractor = self.processor.feature_extractor
        clips = [read_audio(path, extractor.sampling_rate) for path in paths]
        inputs = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        longer = torch.tensor([[len(clip) > extractor.nb_max_samples] for clip in clips])
        return self.model.get_audio_features(inputs["input_features"].float(), longer).pooler_output

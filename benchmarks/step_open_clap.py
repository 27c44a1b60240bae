"""Our contender: the trainer's own step."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModel

from benchmarks.workload import CLIP_SAMPLES, PAD, Step, Workload, roberta_base, serve
from open_clap.audio.specaugment import draw_stripes
from open_clap.model import CLAP
from open_clap.tokenizer import ByteTokenizer
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.towers.registry import create_audio_tower
from training.allocator import keep_freed_memory
from training.data.batch import Batch
from training.distributed.world import World
from training.settings.sections import HardwareConfig, Settings
from training.state import create_state
from training.task import ContrastiveTask
from training.train import train_step


def build(workload: Workload) -> Step:
    settings = Settings(hardware=HardwareConfig(precision="bf16", compile=workload.compile))
    config, size = settings.model, len(workload.waveform)
    text_tower = HuggingFaceText(config, AutoModel.from_config(roberta_base()))
    # The captions are ids already, so the tokenizer is never called.
    model = CLAP(config, create_audio_tower(config), text_tower, ByteTokenizer(77))
    keep_freed_memory()
    world = World(device=workload.device)
    state = create_state(ContrastiveTask(model, settings.optim, world), settings, 1_000_000, world)

    random, front_end = np.random.RandomState(0), config.front_end
    stripes = [
        draw_stripes(settings.spec_augment, front_end.clip_frames, front_end.mels, random)
        for _ in range(size)
    ]
    audio = Batch(
        audio=workload.waveform,
        lengths=torch.full((size,), CLIP_SAMPLES),
        clips=tuple(range(size)),
        stripes=torch.tensor(stripes),
    ).to(workload.device)
    batches = [replace(audio, ids=ids, mask=ids != PAD) for ids in workload.captions]
    return lambda number: train_step(state, batches[number]).loss


if __name__ == "__main__":
    serve(build)

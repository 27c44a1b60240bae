"""Our contender: the trainer's own step, set up from the trainer's own flags."""

import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.random_roberta import PAD, save_random_roberta
from benchmarks.state import state_for
from benchmarks.workload import CLIP_SAMPLES, Step, Workload, serve
from open_clap.audio.specaugment import draw_stripes
from training.data.batch import Batch
from training.distributed.join import join_world
from training.settings.flags import parse_settings
from training.train import train_step


def build(workload: Workload, stack: ExitStack) -> Step:
    with TemporaryDirectory() as folder:
        save_random_roberta(Path(folder))
        flags = ["--tmodel", folder, "--text-pooling=pooler", f"--device={workload.device}"]
        flags += [f"--precision={workload.precision}", "--hang-timeout=36000"]
        settings = parse_settings([*flags, *shlex.split(workload.flags)])
        world = stack.enter_context(join_world(settings.hardware))
        state = state_for(settings, world)

    random, front_end = np.random.RandomState(0), settings.model.front_end
    size = len(workload.waveform)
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
    batches = [
        replace(audio, ids=ids, mask=ids != PAD, caption_lengths=lengths)
        for ids, lengths in zip(workload.captions, workload.lengths, strict=True)
    ]
    return lambda number: train_step(state, batches[number]).loss


if __name__ == "__main__":
    with ExitStack() as resources:
        serve(lambda workload: build(workload, resources))

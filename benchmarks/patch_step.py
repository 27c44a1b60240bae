"""Time a training step of `patch-roberta` beside `htsat-tiny-roberta`, on long and mixed clips.

HTS-AT fills every clip to 10 s, so it has one case. If no padding is computed, the step on clips of
1 to 10 s lies midway between those on 1 s and on 10 s. All take turns. Prints a JSON object.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import cast

import torch

from benchmarks.contender import BATCH_SIZE, STEPS
from benchmarks.random_roberta import END, PAD, START, save_random_roberta
from benchmarks.state import state_for
from benchmarks.workload import CLIP_SAMPLES, caption_lengths
from open_clap.towers.base import AudioTower, length_mask
from training.data.augment.token_dropping import TokenDropping
from training.data.batch import Batch
from training.data.order import Order, Slot
from training.distributed.join import join_world
from training.settings.flags import parse_settings
from training.settings.sections import Settings
from training.state import TrainState
from training.train import train_step

RECIPES = ("htsat-tiny-roberta", "patch-roberta")


def audio_tower_of(state: TrainState) -> AudioTower:
    return cast(AudioTower, state.task.model.audio_tower)


def batch_for(settings: Settings, lengths: torch.Tensor, state: TrainState) -> Batch:
    """Make noise of these lengths, with the same captions each time, as the loader would."""
    torch.manual_seed(0)
    size, tower = len(lengths), audio_tower_of(state)
    tokens = caption_lengths(size)
    mask = length_mask(tokens, int(tokens.max()))
    ids = torch.randint(3, 50_000, mask.shape).scatter(1, tokens[:, None] - 1, END)
    ids[:, 0] = START
    batch = Batch(
        audio=0.1 * torch.randn(size, width := int(lengths.max())) * length_mask(lengths, width),
        lengths=lengths,
        clips=tuple(range(size)),
        ids=ids.masked_fill(~mask, PAD),
        mask=mask,
        caption_lengths=tuple(tokens.tolist()),
    )
    if tower.patch_frames:
        dropping = TokenDropping(
            front_end=settings.model.front_end,
            patch_frames=tower.patch_frames,
            share=settings.shortcuts.drop_tokens,
            until_step=1,
            order=(order := Order(sizes=[size], global_batch_size=size, seed=0)),
        )
        slots: list[Slot] = [*next(iter(order.batches(range(1), 0, 1)))]
        batch = replace(batch, **dropping.draw(slots, lengths.tolist()))
    return batch.to(state.world.device)


def seconds_for(state: TrainState, batch: Batch, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        train_step(state, batch)
    if state.world.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--steps", type=int, default=STEPS, help="steps in a round")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds, after one to warm up")
    flags = parser.parse_args()

    shares = {
        "10 s": torch.ones(flags.batch_size),
        "1 to 10 s": torch.linspace(0.1, 1, flags.batch_size),
        "1 s": torch.full([flags.batch_size], 0.1),
    }
    with TemporaryDirectory() as folder:
        save_random_roberta(Path(folder))
        same = [f"--tmodel={folder}", "--text-pooling=pooler", "--hang-timeout=36000"]
        settings = {name: parse_settings([f"--config={name}", *same]) for name in RECIPES}
        with join_world(settings[RECIPES[0]].hardware) as world:
            states = {name: state_for(one, world) for name, one in settings.items()}
            cases = {
                f"{name}, {clips}": (
                    state,
                    batch_for(settings[name], (share * CLIP_SAMPLES).long(), state),
                )
                for name, state in states.items()
                for clips, share in shares.items()
                if name == RECIPES[1] or clips == "10 s"
            }
            rounds = [
                {name: seconds_for(*case, flags.steps) for name, case in cases.items()}
                for _ in range(1 + flags.rounds)
            ]
    seconds = {name: median(one[name] for one in rounds[1:]) for name in cases}
    towers = {name: audio_tower_of(state) for name, state in states.items()}
    result = {
        "seconds_a_step": seconds,
        "speedup": {
            clips: seconds[f"{RECIPES[0]}, 10 s"] / seconds[f"{RECIPES[1]}, {clips}"]
            for clips in shares
        },
        "audio_parameters": {
            name: sum(one.numel() for one in tower.parameters()) for name, tower in towers.items()
        },
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()

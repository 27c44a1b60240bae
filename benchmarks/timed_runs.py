"""Train on `sequences` with one core, and score each checkpoint against the time that it took."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit import ROOT
from benchmarks.peers import KEEP_FREED_MEMORY
from benchmarks.sequences import SCENES
from training.settings.config_file import read_config_file

Curve = list[dict[str, float]]
"""For each checkpoint, its `seconds` since the command began, and its scores."""

# The nearest to `small`: its front end, its tokens of 40 ms, and towers of its width and depth.
OPEN_CLIP_MODEL = {
    "embed_dim": 128,
    "audio_cfg": {
        **{"model_type": "naflexvit", "sample_rate": 16000, "window_size": 512, "hop_size": 160},
        **{"mel_bins": 64, "fmin": 50, "fmax": 8000, "patch_freq": 64, "patch_time": 4},
        **{"in_chans": 1, "audio_seq_len": 126, "rope_type": "axial"},
        "naflexvit_cfg": {"embed_dim": 128, "depth": 3, "num_heads": 4, "mlp_ratio": 4.0},
    },
    "text_cfg": {"context_length": 20, "vocab_size": 49408, "width": 128, "heads": 4, "layers": 2},
}
# The rest of `small`'s settings, and open_clip's own quickest.
OPEN_CLIP_FLAGS = """--batch-size 32 --warmup 60 --wd 0.1 --beta2 0.98 --grad-clip-norm 1
    --dataset-type webdataset-audio --naflex-seq-lens 126 --precision fp32 --device cpu --workers 0
    --opt-kwargs fused=True --name run"""
OPEN_CLIP_PAIRS = 800 * 32


@dataclass(frozen=True)
class Run:
    name: str
    config: str
    """One of ours, or `open_clip`."""
    changes: Mapping[str, Any]
    seed: int
    points: int = 1
    """How many checkpoints it has, evenly spaced."""


def measure(run: Run, scored_on: str, output: Path, peer: Path, core: int) -> Curve:
    """Train and score a run, as far as `output` lacks that. Scoring is not timed.

    The dev set is for choosing, so only the last checkpoint is scored on it.
    """
    folder, theirs = output / "runs" / f"{run.name}-{run.seed}", run.config == "open_clip"
    python = [str(one) for one in ("taskset", "-c", core, peer if theirs else sys.executable, "-m")]
    if not (times := folder / "seconds.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        shards, started = output / "task/train", time.time()
        arguments = (_their_arguments if theirs else _our_arguments)(run, shards, folder)
        _call([*python, *arguments, f"--seed={run.seed}"], KEEP_FREED_MEMORY if theirs else {})
        saved = sorted(folder.glob("run/checkpoints/*_[0-9]*"), key=os.path.getmtime)
        times.write_text(json.dumps([[str(one), one.stat().st_mtime - started] for one in saved]))
        shutil.rmtree(folder / "audio", ignore_errors=True)
    if not (result := folder / f"{scored_on}.json").exists():
        seconds = dict(json.loads(times.read_text())[-1 if scored_on == "dev" else 0 :])
        scoring = ["benchmarks.sequence_scores", str(output / "task" / scored_on), *seconds]
        scores = json.loads(_call([*python, *scoring], KEEP_FREED_MEMORY))
        curve = [{"seconds": at, **some} for at, some in zip(seconds.values(), scores, strict=True)]
        result.write_text(json.dumps(curve))
        last = {key: round(one, 3) for key, one in curve[-1].items()}
        print(folder.name, scored_on, last, file=sys.stderr)
    return json.loads(result.read_text())


def _our_arguments(run: Run, shards: Path, folder: Path) -> list[str]:
    steps = {**read_config_file(run.config), **run.changes}["max_steps"]
    # `losses` has no flag, so the changes go into a copy of the config.
    (config := folder / "config.yaml").write_text(
        json.dumps({**read_config_file(run.config), **run.changes})
    )
    return [
        *("training.main", f"--config={config}", f"--train-data={shards}", "--workers=0"),
        *(f"--output={folder / 'run'}", f"--audio-cache={folder / 'audio'}", "--report-to=none"),
        *(f"--save-every={steps // run.points}", "--keep-checkpoints=none", "--device=cpu"),
        "--precision=fp32",
    ]


def _their_arguments(run: Run, shards: Path, folder: Path) -> list[str]:
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": OPEN_CLIP_MODEL}))
    # It saves after an epoch, whose length is ours to choose.
    epochs = max(run.points, OPEN_CLIP_PAIRS // SCENES["train"])
    return [
        *("open_clip_train.main", f"--model=local-dir:{folder}", f"--logs={folder}"),
        *("--train-data", "::".join(map(str, sorted(shards.glob("*.tar"))))),
        *(f"--train-num-samples={OPEN_CLIP_PAIRS // epochs}", f"--epochs={epochs}"),
        *(f"--save-frequency={epochs // run.points}", f"--lr={run.changes['lr']}"),
        *OPEN_CLIP_FLAGS.split(),
    ]


def _call(command: list[str], env: Mapping[str, str]) -> str:
    variables = {**os.environ, **env, "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{ended.stderr[-3000:]}")
    return ended.stdout

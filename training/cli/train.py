"""The commands that train, and those that go with a run: `download` and `report`."""

import sys
from inspect import getdoc
from pathlib import Path
from typing import Any

from open_clap.collector import without_collecting
from open_clap.io.claims import REPORT, claim
from training.distributed.launcher import find_placement
from training.settings.config_file import Layer
from training.settings.flags import (
    DEFAULTS,
    parse_evaluation,
    parse_settings,
)
from training.settings.methods import LossConfig, TuningConfig
from training.settings.parser import Parser
from training.settings.schema import TYPES, names_in

# These are for pretraining, or would put the head on a projection that was never trained.
NOT_FOR_A_PROBE = {
    *("prompt", "text_augment_selection", "class_descriptions", "train_num_samples"),
    *("shard_sizes", "shuffle_window", "download_cache", "download_cache_gb", "remote_sync"),
    *("pretrained_text", "skip_mismatch", "clap_mlploss", "truncate_dim"),
    *("drop_tokens", "drop_tokens_until", "frozen_dropout", "min_views"),
    *names_in(LossConfig, TuningConfig),
}
PROBE = TYPES.keys() - NOT_FOR_A_PROBE
# Whatever a config that was written for pretraining says.
FOR_A_PROBE = {**vars(LossConfig()), **vars(TuningConfig()), "groups": {}, "drop_tokens": 0}
FOR_A_PROBE["min_views"] = None
# Both batch sizes can be split over 1, 2, 3, 4, 6 or 8 processes.
ON_AUDIO = {"global_batch_size": 24, "epochs": 10, "lr": 3e-5, "warmup": 20, "log_every": 10}
ON_FEATURES = {"global_batch_size": 240, "max_steps": 1500, "val_frequency": 0, "save_frequency": 0}


def train(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Pretrain or fine-tune a CLAP model. Run the same command again to resume it.

    torchrun --nproc-per-node 2 -m training.main --config small \\
        --train-data train.csv --val-data test.csv --output runs/first
    """
    settings = parse_settings(argv, spelling, getdoc(train), True, find_placement().rank)
    # Only now, so that help and a mistyped flag do not wait for torch.
    with without_collecting():
        from training.run import fit
    return fit(settings)


def probe(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Train a classifier on a model's audio embeddings. Run the same command again to resume it.

        open-clap probe --pretrained laion/clap-htsat-fused --lp-freeze \\
            --lp-loss ce --train-data train.csv --val-data test.csv --output runs/probe

    The defaults shown are for fine-tuning. With --lp-freeze and no augmentation each clip is
    embedded once, and the head takes 1500 steps of 240 clips. `open-clap classify` uses it.
    """
    settings, every_checkpoint = parse_evaluation(
        spelling, argv, getdoc(probe), PROBE, find_placement().rank, probe_defaults, FOR_A_PROBE
    )
    from training.jobs.probe import run_probes

    return run_probes(settings, every_checkpoint)


def probe_defaults(given: Layer) -> Layer:
    frozen = given.get("lp_freeze")
    augmented = any(given.get(name) for name in ("mixup", "gain_db", "noise_snr_db", "cache_views"))
    chosen: dict[str, Any] = ON_FEATURES if frozen and not augmented else ON_AUDIO
    return {
        **DEFAULTS,
        **chosen,
        "max_warmup_share": 0.5,
        **({"warmup": 0, "schedule": "constant"} if frozen else {}),
        "lp_lr": given.get("lr", 3e-3),
        "keep_checkpoints": 1,
        "top_k_checkpoint_select_metric": "acc" if given.get("lp_loss") == "ce" else "map",
    }


def download(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Fetch all that a training command needs, for compute nodes that have no network.

        open-clap download --config finetune

    It takes the flags of train, and reads no data. Train with HF_HUB_OFFLINE=1, and with HF_HOME
    on a disk that both machines see.
    """
    settings = parse_settings(argv, spelling, getdoc(download))
    from huggingface_hub.constants import HF_HUB_CACHE

    from open_clap import load
    from training.checkpoint.restore import starting_model

    # Whatever building the model fetches is just what training will ask for.
    config = starting_model(settings.start, to_train=True).config
    for teacher in settings.loss.teacher:
        load(teacher, trust_code=settings.run.trust_code)
    return {"amodel": config.amodel, "tmodel": config.tmodel, "cache": HF_HUB_CACHE}


def report(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Print runs' scores side by side, and put them on the same plots with their settings.

        open-clap report runs/first runs/second --output compare.html

    The runs may still be training.
    """
    parser = Parser(prog=spelling, description=getdoc(report))
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    parser.add_argument("--output", type=Path, default=Path("compare.html"), help="[compare.html]")
    flags = parser.parse_args(argv)
    output = claim(flags.output, REPORT)
    from training.checkpoint.folder import RunFolder
    from training.evaluation.reports.tables import side_by_side
    from training.reporting.page import write_report

    scores = write_report([RunFolder(path.expanduser()) for path in flags.runs], output)
    print(side_by_side(scores), file=sys.stderr)
    return {"output": str(output), "num_runs": len(flags.runs), "scores": scores}

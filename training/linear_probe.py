"""Train a classifier on a model's audio embeddings. Run the same command again to resume it.

    python -m training.linear_probe --pretrained laion/clap-htsat-fused --lp-freeze \\
        --lp-loss ce --train-data train.csv --val-data test.csv --output runs/probe

The defaults shown are for fine-tuning. With --lp-freeze and no augmentation each clip is embedded
once, and the head takes 1500 steps of 240 clips. `open-clap classify` labels new files with it.
"""

from typing import Any

from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation_flags import DEFAULTS, parse_evaluation
from training.settings.layers import Layer
from training.settings.methods import LossConfig, TuningConfig
from training.settings.schema import TYPES, names_in

# These are for pretraining, or would put the head on a projection that was never trained.
NOT_FOR_A_PROBE = {
    *("prompt", "text_augment_selection", "class_descriptions", "train_num_samples"),
    *("pretrained_text", "skip_mismatch", "clap_mlploss", "truncate_dim"),
    *("drop_tokens", "drop_tokens_until", "frozen_dropout"),
    *names_in(LossConfig, TuningConfig),
}
SETTINGS = TYPES.keys() - NOT_FOR_A_PROBE
# Whatever a config that was written for pretraining says.
FOR_A_PROBE = {**vars(LossConfig()), **vars(TuningConfig()), "groups": {}, "drop_tokens": 0}
# Both batch sizes can be split over 1, 2, 3, 4, 6 or 8 processes.
ON_AUDIO = {"global_batch_size": 24, "epochs": 10, "lr": 3e-5, "warmup": 20, "log_every": 10}
ON_FEATURES = {"global_batch_size": 240, "max_steps": 1500, "val_frequency": 0, "save_frequency": 0}


def defaults(given: Layer) -> Layer:
    frozen = given.get("lp_freeze")
    augmented = any(given.get(name) for name in ("mixup", "gain_db", "noise_snr_db", "cache_views"))
    chosen: dict[str, Any] = ON_FEATURES if frozen and not augmented else ON_AUDIO
    return {
        **DEFAULTS,
        **chosen,
        **({"warmup": 0, "schedule": "constant"} if frozen else {}),
        "lp_lr": given.get("lr", 3e-3),
        "keep_checkpoints": 1,
        "top_k_checkpoint_select_metric": "acc" if given.get("lp_loss") == "ce" else "map",
    }


def main() -> dict[str, Any]:
    settings, every_checkpoint = parse_evaluation(
        "linear_probe", __doc__, SETTINGS, find_placement().rank, defaults, FOR_A_PROBE
    )
    from training.jobs.probe import run_probes

    return run_probes(settings, every_checkpoint)


if __name__ == "__main__":
    run_command(main)

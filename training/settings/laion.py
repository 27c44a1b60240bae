"""LAION-CLAP's flags that have no setting here, so that its command lines run unchanged.

None of them shows in `--help`. Its other flags are settings of the same names.
"""

import argparse
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from open_clap.errors import InputError, flag
from training.settings.optim import SPLIT, SPLIT_FLAGS
from training.settings.parser import Parser

FROM_IMAGES = "it is left over from image models, and LAION-CLAP never reads it"
NOT_NEEDED = {
    "gather_with_grad": "gradients always flow back through the gathered embeddings",
    "local_loss": "each rank always scores just its own pairs",
    "parallel_eval": "evaluation always runs on all ranks, and sees each clip once",
    "ddp_static_graph": "DDP's buckets are always laid out once",
    "no_set_device_rank": "a rank that sees one GPU takes that one",
    "log_local": "rank 0 logs for all, and any rank's error goes to standard error",
    "debug": "out.log always has every message",
    "skip_scheduler": "LAION-CLAP never reads it; --schedule constant keeps the rate level",
    "trace": "it is for image models; --compile speeds this one up",
    "torchscript": "it is for image models; --compile speeds this one up",
    **dict.fromkeys(("pretrained_image", "lock_image", "lock_image_freeze_bn_stats"), FROM_IMAGES),
}
NOT_NEEDED_WITH_VALUE = {
    "val_num_samples": "evaluation counts its clips",
    "train_ipc": "--class-balanced draws by the labels in the data",
    "val_ipc": "evaluation takes every clip",
    "openai_model_cache_dir": "downloads go to Hugging Face's cache, which HF_HOME can move",
    "sleep": "jobs that start together do not get in each other's way",
    **dict.fromkeys(("csv_separator", "csv_img_key", "csv_caption_key", "C"), FROM_IMAGES),
    **dict.fromkeys(("imagenet_val", "imagenet_v2", "zeroshot_frequency"), FROM_IMAGES),
    "lock_image_unlocked_groups": FROM_IMAGES,
}
# These stand for other settings.
TRANSLATED = ("resume", "dist_url")
# Its scripts pass these to every command, whether or not that has a use for them.
SETTINGS = {
    *("dataset_type", "datasetpath", "datasetnames", "datasetinfos", "full_train_dataset"),
    *("exclude_eval_dataset", "dataset_proportion", "remotedata", "class_label_path", "workers"),
    *("train_data", "val_data", "train_num_samples", "prefetch_factor", "text_augment_selection"),
    *("data_filling", "data_truncating", "amodel", "tmodel", "enable_fusion", "fusion_type"),
    *("pretrained", "pretrained_audio", "pretrained_text", "freeze_text", "freeze_text_after"),
    *("force_quick_gelu", "optimizer", "warmup", "epochs", "batch_size", "precision", "seed"),
    *(*SPLIT, *SPLIT_FLAGS, "split_opt", "clap_mlploss", "kappa", "dist_backend", "use_bn_sync"),
    *("logs", "name", "save_frequency", "save_most_recent", "save_top_performance"),
    *("top_k_checkpoint_select_dataset", "top_k_checkpoint_select_metric", "copy_codebase"),
    *("report_to", "wandb_notes", "wandb_id", "val_frequency", "eval", "mixup", "horovod"),
    *("lp_mlp", "lp_freeze", "lp_act", "lp_loss", "lp_metrics", "lp_lr"),
}
# Of those, the ones that nobody else needs, which help lists apart.
ITS_OWN = {
    *("datasetpath", "datasetnames", "datasetinfos", "full_train_dataset", "exclude_eval_dataset"),
    *("remotedata", "text_augment_selection", "data_truncating", "force_quick_gelu", "kappa"),
    *(*SPLIT_FLAGS, "split_opt", "clap_mlploss", "save_most_recent", "copy_codebase"),
}
HIDDEN = argparse.SUPPRESS


def add_laion_flags(parser: Parser) -> None:
    for name in (*NOT_NEEDED, "horovod"):
        parser.add_argument(flag(name), action="store_true", default=HIDDEN, help=HIDDEN)
    for name in (*NOT_NEEDED_WITH_VALUE, *TRANSLATED):
        parser.add_argument(flag(name), default=HIDDEN, help=HIDDEN)


def translate(parsed: Mapping[str, Any], names: Container[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments without LAION-CLAP's own, and a note on each that has no effect.

    Args:
        names: the settings that the command has.
    """
    reasons, given = NOT_NEEDED | NOT_NEEDED_WITH_VALUE, dict(parsed)
    notes = [f"{flag(name)} is not needed: {reasons[name]}" for name in parsed if name in reasons]
    if given.get("pretrained") == "openai" and not Path("openai").exists():
        raise InputError("--pretrained openai: OpenAI's CLIP weights do not load; leave it out")
    if given.get("logs", "").lower() == "none":
        del given["logs"]
        if "save_frequency" in names:
            given |= {"save_frequency": "0", "save_minutes": "none"}
            notes.append("--logs none: there is still a run folder, with only the last checkpoint")
    if given.get("horovod") and "parallel" in names:
        del given["horovod"]
        given["parallel"] = "horovod"
        if given.pop("dist_backend", None):
            notes.append("--dist-backend is not needed: Horovod's build decides")
    _meet_at(given.pop("dist_url", "env://"))
    if source := given.pop("resume", None):
        if "fork_from" in names:
            given |= _resuming(Path(source).expanduser(), given)
        else:
            notes.append("--resume is not needed: this command goes on from its --output")
    return {name: value for name, value in given.items() if name not in reasons}, notes


def _meet_at(url: str) -> None:
    """Set the address at which the ranks meet.

    torchrun has already told its ranks where to meet, and wins.
    """
    if url == "env://":
        return
    parts = urlsplit(url)
    if parts.scheme != "tcp" or not parts.netloc.rpartition(":")[2].isdecimal():
        raise InputError(f"--dist-url must be env:// or tcp://HOST:PORT, got {url!r}")
    os.environ.setdefault("MASTER_ADDR", parts.hostname or "localhost")
    os.environ.setdefault("MASTER_PORT", parts.netloc.rpartition(":")[2])


def _resuming(source: Path, given: Mapping[str, Any]) -> dict[str, str]:
    """Translate LAION-CLAP's `--resume`.

    A run folder goes on in place, unless another is named. A checkpoint is forked.
    """
    if source.is_file():
        raise InputError(
            f"--resume {source}: the optimizer's state in LAION-CLAP's files does not carry over; "
            "--pretrained starts a new run from their weights"
        )
    if not source.is_dir():
        raise InputError(f"--resume {source}: no such run folder or checkpoint")
    named = given.get("output") or given.get("name")
    in_place = (source / "run.json").is_file() and not named
    return {"output": str(source)} if in_place else {"fork_from": str(source)}

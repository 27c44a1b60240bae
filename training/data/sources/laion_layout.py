"""The sources that a run's settings name, in LAION's `<path>/<dataset>/<split>/` layout or not."""

from collections.abc import Sequence
from pathlib import Path

from open_clap.errors import InputError
from training.data.sources.spec import SYNTHETIC, VALIDATION_OPTIONS, Spec, shards_in
from training.settings.data import DataConfig, LayoutConfig

REMOTE_PATH = "s3://s-laion-audio/webdataset_tar"
EVALUATION_SPLITS = ("valid", "test", "eval")
ALL_SPLITS = ("train", "balanced_train", "unbalanced_train", *EVALUATION_SPLITS)
# A bucket is not listed, so its splits must be known. All other sets have `train` and `test`.
REMOTE_SPLITS = {
    **dict.fromkeys(
        ("audiocaps", "Clotho", "FSD50K", "fsd50k_class_label", "fsd50k_200_class_label"),
        ("train", "valid", "test"),
    ),
    **dict.fromkeys(
        ("audioset", "audioset_t5", "audioset_t5_debiased"),
        ("balanced_train", "unbalanced_train", "eval"),
    ),
}


def training_specs(config: DataConfig) -> list[Spec]:
    layout, specs = config.layout, _given(config, config.train_data, "synthetic:train")
    for dataset in layout.datasetnames:
        whole = dataset in layout.full_train_dataset
        wanted = [*layout.datasetinfos, *(ALL_SPLITS if whole else ())]
        if not (found := _splits(layout, dataset, wanted)) and not _splits(layout, dataset):
            raise InputError(
                f"{Path(layout.datasetpath, dataset)} has no shards in any of "
                f"{', '.join(dict.fromkeys([*wanted, *EVALUATION_SPLITS]))}: check --datasetpath"
            )
        specs += found
    for spec in specs:
        if misplaced := [key for key in VALIDATION_OPTIONS if spec.values(key)]:
            raise InputError(f"{spec.name} is trained on, so its {misplaced[0]} has no effect")
    return specs


def validation_specs(config: DataConfig) -> list[Spec]:
    layout, specs = config.layout, _given(config, config.val_data, "synthetic:test")
    for dataset in layout.datasetnames:
        if dataset not in (*layout.full_train_dataset, *layout.exclude_eval_dataset):
            specs += _splits(layout, dataset)
    names = [spec.name for spec in specs]
    for spec in specs:
        if names.count(spec.name) > 1:
            raise InputError(f"two validation sets are named {spec.name!r}: give each as NAME=PATH")
        if spec.weight:
            raise InputError(f"{spec.name} is a validation set, so a weight has no effect")
    return specs


def _given(config: DataConfig, texts: Sequence[str], toy: str) -> list[Spec]:
    specs = [Spec.parse(text) for text in texts]
    if config.dataset_type != "toy":
        return specs
    if config.layout.datasetnames or any(spec.location not in SYNTHETIC for spec in specs):
        raise InputError("--dataset-type toy brings its own sounds: leave out the other data")
    return specs or [Spec.parse(toy)]


def _splits(
    layout: LayoutConfig, dataset: str, wanted: Sequence[str] = EVALUATION_SPLITS
) -> list[Spec]:
    """Those of the wanted splits that a data set has."""
    specs = []
    for split in dict.fromkeys(wanted):
        if layout.remotedata:
            location = f"{REMOTE_PATH}/{dataset}/{split}/"
            exists = split in REMOTE_SPLITS.get(dataset, ("train", "test"))
        else:
            location = str(Path(layout.datasetpath, dataset, split).expanduser())
            exists = Path(location).is_dir() and bool(shards_in(location))
        if exists:
            specs.append(Spec(name=f"{dataset}-{split}", location=location))
    return specs

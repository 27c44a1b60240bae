"""How a source is written, and the local paths that it stands for."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from open_clap.audio.excerpt import AUDIO_SUFFIXES
from open_clap.errors import InputError
from open_clap.io.folders import is_hidden
from open_clap.io.urls import URL, redacted
from training.data.source import LOG_MEL_SUFFIX, split_suffix
from training.settings.data import DataConfig, LayoutConfig, ReadingConfig
from training.settings.schema import convert, takes_several

# ---- How a source is written: `[NAME=]LOCATION[::option=value...]`.

SYNTHETIC = {"synthetic:train": "train", "synthetic:test": "test"}
IN_PYTHON = "python:"
"""How the location begins of a data set that a program has passed in."""
SCENES = "scenes:"
"""How the location begins of scenes that are mixed from the source which follows."""
REMOTE = f"pipe:|{URL}"
TABLE_FORMATS = "csv|tsv|jsonl?|ndjson|parquet|arrow|xlsx"
VALIDATION_OPTIONS = (
    "val-every",
    "val-frequency",
    "prompt",
    "class-label-path",
    "class-descriptions",
)
OWN_OPTIONS = ("weight", "where", *VALIDATION_OPTIONS)
PATH_OPTIONS = ("audio-root", "label-names", "class-label-path", "class-descriptions")


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    location: str
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        head, *rest = re.split(r"::(?=[A-Za-z_-]+=)", text)
        pairs = (option.partition("=") for option in rest)
        options = tuple((key.replace("_", "-"), value) for key, _, value in pairs)
        known = [*OWN_OPTIONS, *(one.name.replace("_", "-") for one in fields(ReadingConfig))]
        for key, _ in options:
            if key not in known:
                raise InputError(
                    f"{redacted(head)} has the unknown option {key!r}; use {', '.join(known)}"
                )
        name, _, location = head.partition("=")
        # A location can hold the sign too, as in `lang=en/train.csv`.
        if not name or not location or re.search("[/:]", name) or os.path.exists(head):  # noqa: PTH110
            name, location = default_name(head), head
        if location == SCENES:
            raise InputError("scenes: needs a source after it, as in scenes:clips.csv")
        return cls(name=name, location=location, options=options)

    def __str__(self) -> str:
        name = "" if self.name == default_name(self.location) else f"{self.name}="
        return "::".join([name + self.location, *map("=".join, self.options)])

    @property
    def is_remote(self) -> bool:
        return bool(re.match(REMOTE, self.location))

    @property
    def is_path(self) -> bool:
        is_made = self.location in SYNTHETIC or self.location.startswith((IN_PYTHON, SCENES))
        return not (self.is_remote or is_made)

    @property
    def clips_of_scenes(self) -> Self | None:
        """The source that `scenes:` mixes, which gets the options; None for any other source."""
        location = self.location.removeprefix(SCENES)
        return None if location == self.location else replace(self, location=location)

    @property
    def is_in_python(self) -> bool:
        return self.location.startswith(IN_PYTHON)

    @property
    def weight(self) -> float | None:
        if not (given := self.values("weight")):
            return None
        try:
            if 0 < float(given[-1]) < float("inf"):
                return float(given[-1])
        except ValueError:
            pass
        raise InputError(f"the weight of {self.name} must be a number above 0, got {given[-1]!r}")

    def values(self, option: str) -> list[str]:
        return [value for key, value in self.options if key == option]

    def without(self, option: str) -> Self:
        return replace(self, options=tuple(pair for pair in self.options if pair[0] != option))

    def absolute(self) -> Self:
        """The same source, spelt so that it is found from any folder."""
        options = ((k, _absolute(v) if k in PATH_OPTIONS else v) for k, v in self.options)
        location = _absolute(self.location) if self.is_path else self.location
        if clips := self.clips_of_scenes:
            location = SCENES + clips.absolute().location
        return replace(self, location=location, options=tuple(options))

    def reading(self, shared: ReadingConfig) -> ReadingConfig:
        """The flags that all sources share, with this one's options laid over them."""
        keys = {key for key, _ in self.options} - {*OWN_OPTIONS}
        return replace(shared, **self.settings(keys))

    def settings(self, keys: Iterable[str]) -> dict[str, Any]:
        """Those of these options that are given, typed like the flags of the same names."""
        given = {}
        for key in keys:
            name, values = key.replace("-", "_"), self.values(key)
            if values:
                text = values if takes_several(name) else values[-1]
                given[name] = convert(name, text, f"{self.name}::{key}")
        return given


def default_name(location: str) -> str:
    """Name a source by its file's stem or its folder; a pattern, by the last part that has none."""
    if location in SYNTHETIC:
        return SYNTHETIC[location]
    if location.startswith(SCENES):
        return f"{default_name(location.removeprefix(SCENES))}-scenes"
    if location.startswith(IN_PYTHON):
        return location.removeprefix(IN_PYTHON)
    if re.match(REMOTE, location):
        url = redacted(location).partition("?")[0]
        if table := re.search(rf"/([\w.-]+?)\.({TABLE_FORMATS})(\.\w+)?$", url):
            return table[1]
        folders = re.findall(r"([\w.-]+)(?=/)", url)
        return folders[-1] if folders else "stream"
    path = Path(_absolute(location))
    if path.exists():
        return path.resolve().name if path.is_dir() else _stem(path)
    folder, pattern = split_pattern(path)
    plain = f"{folder}/".replace("//", "/") + re.split(r"[{*?[]", pattern)[0]
    if plain == str(path):
        return _stem(path)
    return plain.rpartition("/")[2].rstrip("-_.0") or Path(plain + "x").parent.name


def split_pattern(path: Path) -> tuple[Path, str]:
    """Split an absolute path into the part that exists, which is literal, and the rest."""
    literal = next(one for one in (path, *path.parents) if os.path.exists(one))  # noqa: PTH110
    return literal, "/".join(path.parts[len(literal.parts) :])


def _stem(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name)).stem


def _absolute(path: str) -> str:
    return path if re.match(REMOTE, path) else str(Path(path).expanduser().absolute())


# ---- Local paths: patterns, what a file's name says, and whether it has changed.

CLIP_SUFFIXES = {*AUDIO_SUFFIXES, LOG_MEL_SUFFIX}
RARER_SUFFIXES = {
    *(".3gp", ".ac3", ".avi", ".bwf", ".m4b", ".m4v", ".mkv", ".mov", ".rf64", ".sph", ".wave")
}
"""Beside another clip of the same name, such a file is what that one was made from."""
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def expand_braces(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError as error:
        raise InputError(f"{redacted(pattern)} has a brace that is never closed") from error


def expand(location: str) -> list[Path]:
    """The paths that a location stands for: itself, or what its braces and wildcards give."""
    path = Path(location).expanduser().absolute()
    if path.exists():
        return [path]
    paths, (folder, rest) = [], split_pattern(path)
    for one in expand_braces(rest):
        root, pattern = split_pattern(folder / one)
        wild = re.search(r"[*?[]", pattern)
        found = glob.glob(pattern, root_dir=root, recursive=True) if wild else [pattern]  # noqa: PTH207
        paths += [root / name for name in sorted(found)]
    if not any(map(os.path.exists, paths)):
        raise InputError(f"{location}: no such file or folder")
    return list(dict.fromkeys(paths))


def local_or_remote(location: str) -> Path | str:
    """Return a path, made absolute, or else the URL or command as it is."""
    return location if re.match(REMOTE, location) else Path(location).expanduser().absolute()


def shards_in(location: str, any_suffix: bool = False) -> list[Path]:
    """The shards that a location names, or that lie right in the folders that it names."""
    shards = []
    for path in expand(location):
        if path.is_dir():
            shards += sorted(path.glob("[!.]*.tar")) or _compressed_shards(path)
        elif any_suffix or path.name.endswith(SHARD_SUFFIXES):
            shards.append(path)
    return shards


def _compressed_shards(folder: Path) -> list[Path]:
    """List a folder's compressed shards. Beside other data, they are its archives."""
    names = sorted(path.name for path in folder.iterdir() if not is_hidden(path.name))
    shards = [folder / name for name in names if name.endswith(SHARD_SUFFIXES)]
    others = (*CLIP_SUFFIXES, ".parquet", ".arrow", ".scp")
    if shards and any(split_suffix(n)[1] in others or (folder / n).is_dir() for n in names):
        return []
    return shards


def without_clip_suffix(name: str) -> str:
    stem, suffix = split_suffix(name)
    return stem if suffix in CLIP_SUFFIXES else name


def id_in(name: str) -> str:
    """The id that a file's name or path stands for."""
    return without_clip_suffix(name.replace("\\", "/").rpartition("/")[2]).strip()


# ---- The sources that a run's settings name, in LAION's `<path>/<dataset>/<split>/` layout or not.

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

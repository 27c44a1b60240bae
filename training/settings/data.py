"""The settings that say what the data is, and how it is read."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal

from open_clap.config import require_slots
from open_clap.errors import InputError, flag, require_positive, require_range

# A share of fewer clips than this says little about the data.
MIN_CLIPS_TO_JUDGE = 200
FIELD = r"\{([^{}]*?)\+?\}"


@dataclass(frozen=True, kw_only=True)
class ReadingConfig:
    """Reading all sources, or one as in train.csv::audio-root=clips"""

    audio_root: str | None = None
    """Where a table's audio is: a folder, by default the table's, or shards to join it to by id."""
    columns: str | None = None
    """For a CSV table with no header: the names of its columns, joined by commas."""
    audio_column: str | None = None
    """The column with the audio's path or, in Parquet, the audio itself."""
    audio_template: str | None = None
    """A path made from a row's columns, such as fold{fold}/{name}.wav."""
    id_column: str | None = None
    """The column with the audio's id: its file's name without the suffix."""
    caption_column: tuple[str, ...] = ()
    """The columns with captions."""
    label_column: tuple[str, ...] = ()
    """The columns with labels, or a column of 0 and 1 for each class. In a folder, folder is each
    clip's subfolder."""
    label_separator: str | None = None
    """What lies between the labels in a cell; by default a comma in a column named labels."""
    label_names: str | None = None
    """A table that names a table's labels or shards' classes, with columns such as id and name."""
    name_pattern: str | None = None
    """Takes columns from each file's name, as in {label}_{note}_{dynamic}. {} skips a part, and
    {label+} may hold the separators too."""
    caption_template: tuple[str, ...] = ()
    """Each makes a caption from a clip's columns, as in "a {dynamic} {label} note". {labels} is all
    its labels, and {name} its file's name as words."""
    start_column: str | None = None
    """The column that says where a clip starts within its file, in seconds; by default start, or
    the like. '' keeps each file whole."""
    end_column: str | None = None
    """The column that says where it ends; by default end, or the like."""
    duration_column: str | None = None
    """The column that says how long a clip with a start and no end is; by default duration."""
    channel_column: str | None = None
    """The column that says which of its file's channels a clip is, counted from 0; by default
    channel. '' mixes them."""
    sheet: str | None = None
    """The sheet of an Excel workbook, if several hold such a table."""
    run_commands: bool = False
    """Run the shell commands that a Kaldi or lhotse manifest gives in place of files."""
    allow_missing: bool = False
    """Use a table however many of its files are absent. Results count them in num_missing."""
    literal_reading: bool = False
    """Read a source by the flags and the plainest names alone. Nothing is inferred from what else
    it holds, or refused for it: splits, absent files, other columns and other tables. A stream
    takes its first folder's sizes.json for all."""
    train_num_samples: int | None = None
    """The clips in an epoch of remote shards, whose sizes are then guessed; or of an iterable."""
    shard_sizes: str | None = None
    """A sizes.json on this disk, for remote shards that have none. open-clap sizes writes it."""

    def __post_init__(self) -> None:
        require_positive(self, "train_num_samples")
        for text in filter(None, (self.name_pattern, *self.caption_template)):
            if re.search("[{}]", re.sub(FIELD, "", text)):
                raise InputError(f"{text!r} has a brace that is not around a column's name")
        if (pattern := self.name_pattern) and not self.name_columns:
            raise InputError(f"--name-pattern {pattern!r} names no column, such as {{label}}")
        if pattern and ("}{" in pattern or pattern.count("+}") > 1):
            raise InputError(f"--name-pattern {pattern!r} needs text between parts, and just one +")
        if len({*self.name_columns}) < len(self.name_columns):
            raise InputError(f"--name-pattern {pattern!r} has a column twice")
        for template in self.caption_template:
            if not all(columns_in(template) or [""]):
                raise InputError(f"--caption-template {template!r} needs columns, as in {{label}}")

    @property
    def name_columns(self) -> list[str]:
        return [*filter(None, columns_in(self.name_pattern or ""))]

    @property
    def template_columns(self) -> list[str]:
        return [name for template in self.caption_template for name in columns_in(template)]

    @property
    def uses_metadata(self) -> bool:
        return bool(self.name_pattern or self.caption_template)


def columns_in(text: str) -> list[str]:
    """List the columns that a name pattern or a caption template has in braces."""
    return [name.strip().lower() for name in re.findall(FIELD, text)]


@dataclass(frozen=True, kw_only=True)
class LayoutConfig:
    """LAION-CLAP's layout: shards in <datasetpath>/<dataset>/<split>/"""

    datasetpath: str = "/mnt/audio_clip/webdataset_tar"
    """The folder with the data sets."""
    datasetnames: tuple[str, ...] = ()
    """The data sets to use. Their valid, test and eval splits are evaluated."""
    datasetinfos: tuple[str, ...] = ("train", "unbalanced_train", "balanced_train")
    """The splits to train on."""
    full_train_dataset: tuple[str, ...] = ()
    """Train on all splits of these data sets, and evaluate on none."""
    exclude_eval_dataset: tuple[str, ...] = ()
    """Do not evaluate on these data sets."""
    remotedata: bool = False
    """Stream the data sets from LAION's bucket, with s3fs or the aws command."""

    def __post_init__(self) -> None:
        for name in ("full_train_dataset", "exclude_eval_dataset", "remotedata"):
            if getattr(self, name) and not self.datasetnames:
                raise InputError(f"{flag(name)} has no effect without --datasetnames")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data"""

    train_data: tuple[str, ...] = ()
    """Tables, folders, shards or URLs to train on, each PATH or NAME=PATH. Options can follow, as
    in a.csv::weight=2::where=fold=1. synthetic:train is the demo's."""
    val_data: tuple[str, ...] = ()
    """Sources to evaluate on, written the same way. synthetic:test is the demo's."""
    dataset_type: Literal["auto", "csv", "webdataset", "toy"] = "auto"
    """Take each source for a table, or shards, whatever its suffix. toy is the demo's sounds."""
    train_where: tuple[str, ...] = ()
    """Train on the rows where all of these hold, each COLUMN=A,B, COLUMN!=A,B or COLUMN>0.2."""
    val_where: tuple[str, ...] = ()
    """Evaluate on the rows where all of these hold."""
    exclude: tuple[str, ...] = ()
    """Do not train on the ids in these .txt or .json lists, or on the clips of these sources."""
    dataset_proportion: float = 1.0
    """Train on this share of each source, chosen by the seed; of shards, whole ones."""
    min_views: int | None = None
    """Repeat the clips, long ones more often, until an epoch has this many. Each repeat has its own
    crop and effects."""
    class_balanced: bool = False
    """Draw each label of a source equally often."""
    group_by_length: bool = False
    """Batch clips of similar length together, for a tower that takes any length."""
    shuffle_block: int | None = None
    """Shuffle blocks of this many neighbouring clips, so that a slow disk reads mostly in order."""
    shuffle_window: int | None = None
    """Clips in the remote shards that are open at once, over all nodes. By default 32768, or those
    of a fifth of the shards if that is less."""
    prompt: tuple[str, ...] = ()
    """Templates that turn a label into a caption, with {} for the label. By default the model's
    own, or else "This is a sound of {}."; in zero-shot, a table's own captions if each label has
    just one."""
    label_captions: bool = False
    """Train on a clip's labels in the prompts even if it has captions, so that classify knows the
    labels too."""
    text_augment_selection: Literal["all", "augment_only"] | None = None
    """Train on the captions under text_augment_all, or text_augment_t5, where a .json has them."""
    long_clips: Literal["whole", "centre"] = "whole"
    """What evaluation hears of a clip that is longer than --clip-seconds: the mean of windows that
    cover it, as every other command does, or one window at its centre."""
    label_times: Literal["follow", "ignore"] = "follow"
    """Where labels have an onset and an offset, a training crop gets just those that sound in it.
    ignore is for times that are not within the files: a clip keeps all its labels, unchecked."""
    shared_captions: Literal["match", "compete"] = "match"
    """In retrieval on a labelled set whose texts repeat: a text matches every clip that has it, or
    else its copies compete, which caps the recall."""
    max_bad_fraction: float = 0.1
    """Stop once more than this share of the training clips are unusable, or of a table's files
    absent."""
    read_timeout: float = 60.0
    """Seconds to wait for one clip, for a download's next bytes, or for an outage to end."""
    index_folder: str | None = None
    """Where indexes are kept; by default ~/.cache/open_clap/index."""
    audio_cache: str | None = None
    """A folder on each node's own disk, where decoded clips are kept for later epochs. By default
    $OPEN_CLAP_AUDIO_CACHE, or one in the first temporary folder that is on such a disk."""
    audio_cache_gb: float = 10.0
    """The most that this folder holds, and at most half of the free space; 0 is no cache."""
    download_cache: str | None = None
    """A folder on each node's own disk for remote training shards. By default
    $OPEN_CLAP_DOWNLOAD_CACHE, or one beside the audio cache."""
    download_cache_gb: float = 50.0
    """The most that this folder holds, and at most half of the free space."""
    workers: int | None = None
    """Loader processes for each rank; with 0 the rank decodes its own clips. By default one on a
    CPU, and beside a GPU one for each of the rank's cores, up to 24."""
    prefetch_factor: int = 4
    """Batches that each loader process prepares ahead, as far as 576 MiB a rank allow."""
    int16_audio: bool = False
    """Send training audio to the device in 16 bits, which halves the traffic, even where that
    rounds and clips it. It changes nothing for 16-bit mono files at the model's rate."""
    reading: ReadingConfig = field(default_factory=ReadingConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)

    def __post_init__(self) -> None:
        require_range(self, "workers", "audio_cache_gb")
        require_range(self, "max_bad_fraction", below=1)
        require_positive(self, "prefetch_factor", "shuffle_block", "read_timeout")
        require_positive(self, "shuffle_window", "download_cache_gb", "min_views")
        require_slots(self.prompt)
        if not 0 < self.dataset_proportion <= 1:
            raise InputError(
                f"--dataset-proportion must be in (0, 1], got {self.dataset_proportion}"
            )
        if self.class_balanced and self.shuffle_block:
            raise InputError("--class-balanced reads all over a source: leave out --shuffle-block")

    def workers_or(self, default: int) -> int:
        return default if self.workers is None else self.workers

    def too_many_bad(self, bad: int, clips: int) -> bool:
        can_judge = clips >= MIN_CLIPS_TO_JUDGE or not self.max_bad_fraction
        return can_judge and bad > self.max_bad_fraction * clips


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

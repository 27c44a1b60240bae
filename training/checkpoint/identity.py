"""What makes a run the same run, so that a resume cannot quietly become another experiment."""

import ast
import hashlib
import json
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import InputError, flag
from open_clap.huggingface import commit_of
from open_clap.io.atomic import write_text
from open_clap.io.formats import parse_json, require_known_format
from open_clap.io.urls import without_secrets
from open_clap.plugins import definition_of, is_plugin, source_file
from open_clap.weights.checkpoint import fingerprint
from open_clap.weights.locate import open_pretrained
from training.data.source import Source
from training.settings.config_file import FORMER_DEFAULTS
from training.settings.evaluation import EvaluationConfig
from training.settings.schema import names_in
from training.settings.sections import PRETRAINED, KeepingConfig, TrackingConfig, default_settings

# ---- Fingerprint what a run learns from besides its settings and its texts: audio, weights and
# code.
# None depends on where its files lie. An empty one means unknown, and matches any other.

CLIPS_SAMPLED, BYTES_SAMPLED = 64, 16384
UNKNOWN = ""


def of_audio(sources: Iterable[Source]) -> list[str]:
    """Hash the middle of some of each source's files, which costs the same for any corpus."""
    return [
        _of_middle(source.item(index).audio)
        for source in (one.stored() for one in sources)
        if source.is_indexed
        for index in range(0, len(source), -(-len(source) // CLIPS_SAMPLED))
    ]


def of_weights(source: str | None) -> str:
    """Hash the tensors of anything that `--pretrained` takes, unless that is gone."""
    with suppress(InputError):
        return fingerprint(open_pretrained(source).read()) if source else UNKNOWN
    return UNKNOWN


def of_code(given: Any) -> str:
    """Hash a user's tower or loss term, with the definitions in its file that it uses.

    Comments, layout and the rest of the file do not count.
    """
    if isinstance(given, str):
        path, name = source_file(given) if is_plugin(given) else None, given.rpartition(":")[2]
    else:
        defined = definition_of(given)
        path = getattr(sys.modules.get(defined.__module__), "__file__", None)
        name = defined.__name__
    try:
        definitions = _definitions(ast.parse(Path(path or "").read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return UNKNOWN
    names = [name]
    for used in names:
        nodes = (node for one in definitions[used] for node in ast.walk(one))
        names += sorted({node.id for node in nodes if isinstance(node, ast.Name)} - {*names})
    code = "\n".join(ast.unparse(one) for used in names for one in definitions[used])
    return hashlib.sha256(code.encode()).hexdigest() if code else UNKNOWN


def _definitions(module: ast.Module) -> dict[str, list[ast.stmt]]:
    """List a file's top-level statements by the names that they define or change."""
    found: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name].append(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for node in (node for target in targets for node in ast.walk(target)):
                if isinstance(node, ast.Name):
                    found[node.id].append(statement)
    return found


def _of_middle(audio: Any) -> str:
    if not isinstance(audio, Excerpt) or isinstance(audio.file, bytes):
        return UNKNOWN
    with suppress(OSError):
        # A pipe or a device could make the read wait for ever.
        if (path := Path(audio.file)).is_file():
            offset, size = audio.place or (0, path.stat().st_size)
            with path.open("rb") as file:
                file.seek(offset + max(size - BYTES_SAMPLED, 0) // 2)
                return hashlib.sha256(file.read(min(size, BYTES_SAMPLED))).hexdigest()[:12]
    return UNKNOWN


# ---- What makes a run the same run, so that a resume cannot quietly become another experiment.

FORMAT_VERSION = 1

# These change how or where the work is done, but not what is learned.
MAY_CHANGE = {
    *("output", "logs", "name", "copy_codebase", "profile", "callbacks", "on_non_finite"),
    *("trust_code", "run_commands", "allow_missing"),
    *names_in(KeepingConfig, EvaluationConfig, TrackingConfig),
    *("workers", "prefetch_factor", "max_bad_fraction", "read_timeout", "index_folder"),
    *("audio_cache", "audio_cache_gb", "download_cache", "download_cache_gb", "remote_sync"),
    *("log_every", "val_every", "val_frequency", "val_at_start", "lp_metrics"),
    *("save_every", "save_frequency", "save_minutes", "save_most_recent"),
    *("device", "dist_backend", "parallel", "compile", "deterministic"),
    *("kernels", "cuda_graphs", "threads"),
    *("micro_batch_size", "grad_checkpointing", "hang_timeout", "join_timeout"),
}
SOUND_FOLDERS = ("noise_folder", "reverb_folder")
# The data may move, so fingerprints stand in for its paths; the global batch does for --batch-size.
COMPARED_OTHERWISE = {
    *("train_data", "val_data", "audio_root", "label_names", "exclude", "datasetpath"),
    *(*SOUND_FOLDERS, "batch_size", "shard_sizes"),
}
COMMITS = "hub_commits"
"""The fingerprint that records, and never refuses: the tensors' own hashes do that."""
CHANGES = {
    "train_audio": "the audio in --train-data has changed",
    "train_shards": "a shard of --train-data was replaced",
    "val_audio": "the audio in --val-data has changed",
    "loss_code": "the code of a loss term has changed",
    "tower_code": "the code of a tower has changed",
    **{name: f"the weights in {flag(name)} have changed" for name in (*PRETRAINED, "teacher")},
}


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The content of a run folder's `run.json`."""

    command: str
    """The module of `training` that runs it."""
    settings: dict[str, Any]
    """Resolved, by field name."""
    fingerprints: dict[str, list[str]]
    """Of the run's inputs, by the setting that names each or by a key of `CHANGES`."""
    batch_size: int | None
    """`--batch-size` as first given, by which the same command is known on any number of ranks."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def write(self, path: Path) -> None:
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = parse_json(path.read_bytes())
            require_known_format(content.pop("format_version"), FORMAT_VERSION, path)
            # The first release kept the secrets in URLs.
            settings = without_secrets(content["settings"])
            # Releases that took one teacher recorded no list.
            if not isinstance(teacher := settings.get("teacher"), list):
                settings["teacher"] = [teacher] if teacher else []
            return cls(**content | {"settings": settings})
        except InputError:
            raise
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot read {path} as a run's record: {error!r}") from error

    def differs(self, now: Self, name: str) -> bool:
        """Compare a fingerprint as far as both know it. An older run has fewer of them."""
        before, after = self.fingerprints.get(name), now.fingerprints.get(name)
        if before is None or after is None:
            return False
        if len(before) != len(after):
            # Another number of clips or terms is reported as such.
            return name.partition("@")[0] not in CHANGES
        return any(one and other and one != other for one, other in zip(before, after, strict=True))

    def completed_by(self, now: Self) -> Self:
        """Add the fingerprints that this run does not have yet."""
        return replace(self, fingerprints=now.fingerprints | self.fingerprints)

    def with_commits(self) -> Self:
        """Record the commit of each model that came from the Hub, once they are all fetched."""
        given = self.settings
        names = [*map(given.get, PRETRAINED), *given["teacher"]]
        for tower, part in (("amodel", "pretrained_audio"), ("tmodel", "pretrained_text")):
            if "@" in given[tower] or not (given.get("pretrained") or given.get(part)):
                names.append(given[tower])
        found = {name: commit_of(name) for name in filter(None, names)}
        commits = [f"{name.partition('@')[0]}@{one}" for name, one in found.items() if one]
        return (
            replace(self, fingerprints={COMMITS: commits} | self.fingerprints) if commits else self
        )

    def require_same_run(self, now: Self, folder: Path) -> None:
        if now.command != self.command:
            raise InputError(
                f"{folder} is a run of training.{self.command}: choose another --output"
            )
        # A setting that is newer than the run had its default.
        before = default_settings() | FORMER_DEFAULTS | self.settings
        changes = [
            f"{flag(name)} was {before[name]} and is now {value}"
            for name, value in now.settings.items()
            if (name not in MAY_CHANGE | COMPARED_OTHERWISE and value != before[name])
            or (name in SOUND_FOLDERS and bool(value) != bool(before[name]))
        ]
        changes += [
            CHANGES.get(name.partition("@")[0], f"the data in {flag(name)} has changed")
            for name in now.fingerprints
            if name != "model" and self.differs(now, name)
        ]
        if changes:
            raise InputError(
                f"{folder} holds a different run: {'; '.join(changes)}. "
                "Undo that to resume it, or choose another --output; --fork-from can start that "
                "from one of this run's checkpoints"
            )

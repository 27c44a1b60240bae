"""Find the weights that the settings name, and the model settings that come with them."""

from pathlib import Path
from typing import Any

from open_clap.errors import InputError
from open_clap.io.urls import is_url
from open_clap.weights.checkpoint import checkpoints_in
from open_clap.weights.folder import CONFIG_FILE
from open_clap.weights.loading import other_towers, tower_settings
from open_clap.weights.locate import open_pretrained
from open_clap.weights.pretrained import Pretrained
from training.settings.config_file import Layer, named_folder
from training.settings.methods import student_side_in


def checkpoints_to_visit(pretrained: str | None, every_checkpoint: bool) -> list[Path]:
    """List the checkpoints that an evaluation goes through, oldest first.

    There are some if a folder of checkpoints is named or, with `every_checkpoint`, a run's.
    """
    if is_url(pretrained):
        if every_checkpoint:
            raise InputError("--every-checkpoint needs a run folder on disk, not a URL")
        return []
    folder = Path(pretrained or "").expanduser()
    if every_checkpoint and (folder / "checkpoints").is_dir():
        folder /= "checkpoints"
    # LAION-CLAP's files have no step in their names.
    theirs = sorted(folder.glob("*.pt"), key=lambda path: (path.stat().st_mtime, path.name))
    found = [] if (folder / CONFIG_FILE).exists() else checkpoints_in(folder) or theirs
    if every_checkpoint and not found:
        raise InputError(f"--every-checkpoint needs a run folder, and {pretrained} has none saved")
    return found


def saved_progress(given: Layer) -> Path | None:
    """The checkpoint that a run will go on from, after which its starting weights do not matter."""
    if (folder := named_folder(given)) and (own := checkpoints_in(folder / "checkpoints")):
        return own[-1]
    return checkpoint_named(fork) if (fork := given.get("fork_from")) else None


def checkpoint_named(source: str) -> Path:
    """A checkpoint itself, or a run folder's newest."""
    path = Path(source).expanduser()
    return [path, *checkpoints_in(path / "checkpoints")][-1].resolve()


def inferred_settings(
    given: Layer, every_checkpoint: bool, stand_in: Path | None
) -> dict[str, Any]:
    """The model settings of the weights that `given` names; a tower's own source wins."""
    settings: dict[str, Any] = {}
    student = None if given.get("pretrained") else student_side_in(given)
    if name := given["teacher"][0] if student else given.get("pretrained"):
        # A run's checkpoints are all alike.
        last = [name, *checkpoints_to_visit(name, every_checkpoint)][-1]
        settings |= (whole := open_weights(last, stand_in)).settings
        settings["prompt"] = whole.notes.prompts
        swapped = [] if given.get("skip_mismatch") else other_towers(given, whole)
        # Another tower brings its own size, and its own front end or tokenizer.
        for side in {*swapped, *filter(None, [student])}:
            old = {*tower_settings(whole, side), *["frame_head"] * (side == "audio")}
            settings = {key: value for key, value in settings.items() if key not in old}
    if name := given.get("pretrained_audio"):
        settings |= tower_settings(open_weights(name, stand_in), "audio")
    if name := given.get("pretrained_text"):
        settings |= tower_settings(open_weights(name, stand_in), "text")
    return settings


def open_weights(source: str | Path, stand_in: Path | None) -> Pretrained:
    """Open `source` or, if it is gone, `stand_in`."""
    try:
        return open_pretrained(source)
    except InputError:
        if not stand_in:
            raise
        return open_pretrained(stand_in)

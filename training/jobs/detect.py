"""Find when sounds happen in files, and write the events as a table, label tracks or a picture."""

import csv
import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from open_clap.detection import FrameScorer
from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.events import Event, clock, events_above, require_threshold, smoothed
from open_clap.files import find_audio, open_files, require_some_usable
from open_clap.inference import inferring
from open_clap.io.atomic import new_folder, require_new, writing_to
from open_clap.io.claims import EVENTS, PLOT, claim, replacing
from open_clap.messages import not_a_formula, printable
from open_clap.weights.loading import load
from training.reporting.timelines import Panel, plot_timelines

log = logging.getLogger(__name__)

FILES_PLOTTED = 8


def detect(
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    labels: list[str],
    prompt: list[str],
    threshold: float,
    output: str | None,
    plot: str | None,
    audacity: str | None,
    window: float | None,
    hop: float | None,
    trust_code: bool = False,
) -> dict[str, Any]:
    require_threshold(threshold)
    paths = [*dict.fromkeys(find_audio(files))]
    labels = [*dict.fromkeys(" ".join(label.split()) for label in labels)]
    if not all(labels):
        raise InputError("one of the --labels is empty")
    table = claim(output, EVENTS) if output else None
    picture = claim(plot, PLOT, "--plot") if plot else None
    if tracks := Path(audacity).expanduser() if audacity else None:
        require_new(tracks)
        with writing_to(tracks):
            pass
    model = load(pretrained, device=working_device(device), trust_code=trust_code)
    scorer = FrameScorer.create(model, window, hop, batch_size)

    skipped: list[str] = []
    found: dict[str, list[Event]] = {}
    panels: list[Panel] = []
    with inferring(model, gradients=False):
        columns, recordings = scorer.phrases(labels, prompt), open_files(model, paths, skipped)
        for path, edges, raw in scorer.scores(recordings, columns, progress=None):
            found[path] = events_above(threshold, scores := smoothed(raw), labels, edges)
            for onset, offset, label, score in found[path]:
                when = f"{clock(onset)} to {clock(offset)}"
                tqdm.write(f"{printable(path)}: {when}  {printable(label)} {score:.3f}", sys.stderr)
            if picture and len(panels) < FILES_PLOTTED:
                panels.append(Panel(path, edges, scores, labels, found[path]))
    require_some_usable(paths, skipped)

    if table:
        _write_table(table, found)
    if tracks:
        _write_tracks(tracks, found)
    if picture:
        if len(found) > len(panels):
            log.warning("%s shows the first %d of the %d files", plot, len(panels), len(found))
        with replacing(picture, PLOT) as partial:
            partial.write_bytes(plot_timelines(panels, threshold, picture.suffix[1:].lower()))
    events = [{"path": path, **one._asdict()} for path, some in found.items() for one in some]
    counts = {"num_events": len(events), "num_files": len(found), "skipped": skipped}
    return {"events": events, **counts, "threshold": threshold, **scorer.method}


def _write_table(table: Path, found: Mapping[str, Sequence[Event]]) -> None:
    """Write DESED's format, in which a file with no events has a row of empty cells."""
    options: dict = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    with replacing(table, EVENTS) as partial, partial.open("w", **options) as file:
        separator = "," if table.suffix.lower() == ".csv" else "\t"
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(["filename", "onset", "offset", "event_label", "score"])
        for path, events in found.items():
            # From the table's folder, so that the table is itself a source.
            name = path
            if not Path(path).is_absolute():
                place = Path(path).parent.resolve() / Path(path).name
                name = os.path.relpath(place, table.parent.resolve())
            name = name if not_a_formula(name) == name else f"./{name}"
            for onset, offset, label, score in events:
                times = f"{onset:.3f}", f"{offset:.3f}"
                writer.writerow([name, *times, not_a_formula(label), f"{score:.4f}"])
            if not events:
                writer.writerow([name, "", "", "", ""])


def _write_tracks(folder: Path, found: Mapping[str, Sequence[Event]]) -> None:
    """Write a label track for each recording, in subfolders like the recordings' own."""
    places = {path: Path(os.path.abspath(path)) for path in found}  # noqa: PTH100
    root = os.path.commonpath([place.parent for place in places.values()])
    stems = Counter(place.with_suffix("") for place in {*places.values()})
    with new_folder(folder) as partial:
        for path, place in places.items():
            stem = place if stems[place.with_suffix("")] > 1 else place.with_suffix("")
            track = partial / f"{stem.relative_to(root)}.txt"
            track.parent.mkdir(parents=True, exist_ok=True)
            lines = (f"{one.onset:.6f}\t{one.offset:.6f}\t{one.label}\n" for one in found[path])
            track.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")

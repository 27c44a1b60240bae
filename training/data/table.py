"""A table of audio paths with captions, labels or both."""

import hashlib
import json
from pathlib import Path

from open_clap.audio.decode import Waveform, read_audio
from open_clap.errors import InputError
from training.data.csv_rows import Row, read_rows
from training.data.source import Annotations, Source


class Table(Source):
    """Rows with the same path are one clip, which has all their captions and labels."""

    def __init__(self, path: Path, audio_root: Path | None = None) -> None:
        import pyarrow as pa

        self.root = (audio_root or path.parent).absolute()
        rows_of, incomplete = _group_by_clip(path)
        digest = hashlib.sha256()
        clips, absent = [], []
        for audio, rows in rows_of.items():
            try:
                size = (self.root / audio).stat().st_size
            except (OSError, ValueError):
                absent.append(self.root / audio)
                continue
            captions = [row.caption for row in rows if row.caption]
            labels = list(dict.fromkeys(row.label for row in rows if row.label))
            clips.append({"audio": audio, "captions": captions, "labels": labels})
            digest.update(json.dumps([Path(audio).name, size, captions, labels]).encode())
        if len(absent) > len(clips):
            raise InputError(
                f"{path}: {len(absent)} of its {len(rows_of)} audio files do not exist, such as "
                f"{absent[0]}; --audio-root sets where relative paths start"
            )

        # Workers share Arrow's buffers; Python objects they would slowly copy, by touching their
        # reference counts.
        self.clips = pa.Table.from_pylist(clips)
        self.fingerprint = digest.hexdigest()
        self.notes = []
        if absent:
            self.notes.append(
                f"{path}: left out {len(absent)} clips whose file is absent, such as {absent[0]}"
            )
        if incomplete:
            self.notes.append(
                f"{path}: left out {len(incomplete)} rows with no path, or with no caption or "
                f"label, such as line {incomplete[0]}"
            )

    def __len__(self) -> int:
        return self.clips.num_rows

    def annotations(self, index: int) -> Annotations:
        captions, labels = self.clips["captions"][index], self.clips["labels"][index]
        return Annotations(captions.as_py(), labels.as_py())

    def read(self, index: int, sample_rate: int) -> Waveform:
        return read_audio(self.root / self.clips["audio"][index].as_py(), sample_rate)


def _group_by_clip(path: Path) -> tuple[dict[str, list[Row]], list[int]]:
    """Return the rows of each audio path, and the line numbers of the rows that are incomplete."""
    rows_of: dict[str, list[Row]] = {}
    incomplete = []
    for row in read_rows(path):
        if row.audio and (row.caption or row.label):
            rows_of.setdefault(str(Path(row.audio.replace("\\", "/"))), []).append(row)
        else:
            incomplete.append(row.line)
    if not rows_of:
        raise InputError(f"{path} has no row with both an audio path and a caption or label")
    return rows_of, incomplete

"""The same clips in every kind of source: each is checked, packed, scored, trained and resumed."""

import gzip
import json

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from open_clap.audio.decode import read_audio
from open_clap.audio.encode import encode_losslessly
from tests.support.evaluations import figures, run
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, flags, records, train, unfinish, weights
from tests.support.servers import web_server
from tests.support.sounds import tone, write_wav
from tests.support.sources import open_source, write_files, write_tar
from training.cli.main import call

CLIPS, RATE = 12, 16000
KINDS = ["nemo", "lhotse", "kaldi", "excel", "saved", "tar.gz", "https", "s3"]
EXTRA = "--max-steps 4 --save-every 2 --global-batch-size 6"


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, s3):
    """Half-second tones: as stretches of one recording, and as files of their own."""
    folder = tmp_path_factory.mktemp("kinds")
    tones = [tone(200 + 150 * n, 0.5, RATE) for n in range(CLIPS)]
    long = write_wav(folder / "long.wav", np.concatenate(tones), RATE)
    parts = read_audio(long, RATE).reshape(CLIPS, -1, 1)
    files = [encode_losslessly(part, RATE)[1] for part in parts]
    rows = [(f"u{n:02}", n / 2, f"tone number {n}") for n in range(CLIPS)]

    def lines(records):
        return "".join(json.dumps(record) + "\n" for record in records)

    recording = {"sources": [{"type": "file", "channels": [0], "source": str(long)}]}
    cuts = [
        {"id": key, "start": start, "duration": 0.5, "recording": recording}
        | {"supervisions": [{"text": text}]}
        for key, start, text in rows
    ]
    nemo = [
        {"audio_filepath": "long.wav", "offset": s, "duration": 0.5, "text": t} for _, s, t in rows
    ]
    write_files(
        folder,
        {
            **{f"plain/{key}.flac": file for (key, *_), file in zip(rows, files, strict=True)},
            **{f"plain/{key}.txt": text for key, _, text in rows},
            "nemo.json": lines(nemo),
            "cuts.jsonl.gz": gzip.compress(lines(cuts).encode()),
            "kaldi/wav.scp": f"r cat {long} |\n",
            "kaldi/segments": "".join(f"{key} r {s} {s + 0.5}\n" for key, s, _ in rows),
            "kaldi/text": "".join(f"{key} {text}\n" for key, _, text in rows),
        },
    )
    book = openpyxl.Workbook()
    for row in [
        ("audio", "start", "end", "text"),
        *(("long.wav", s, s + 0.5, t) for _, s, t in rows),
    ]:
        book.active.append(row)
    book.save(folder / "t.xlsx")
    cells = {
        "audio": [{"bytes": file, "path": None} for file in files],
        "text": [t for *_, t in rows],
    }
    datasets.Dataset(pa.table(cells)).save_to_disk(folder / "saved")
    members = []
    for (key, _, text), file in zip(rows, files, strict=True):
        members += [(f"{key}.audio.flac", file), (f"{key}.caption.txt", text)]
    shard = write_tar(folder / "shard", members).read_bytes()
    write_files(folder, {"0.tar.gz": gzip.compress(shard)})
    s3(folder, "s3://kinds/set")
    with web_server(folder) as server:
        yield {
            "plain": f"{folder}/plain",
            "nemo": f"{folder}/nemo.json",
            "lhotse": f"{folder}/cuts.jsonl.gz",
            "kaldi": f"{folder}/kaldi::run-commands=true",
            "excel": f"{folder}/t.xlsx",
            "saved": f"{folder}/saved",
            "tar.gz": f"{folder}/0.tar.gz",
            "https": f"{server.url}/nemo.json?token=abc",
            "s3": "s3://kinds/set/t.xlsx",
        }


def fit(location, folder, processes):
    arguments = f"{EXTRA} --examples --val-data set={location}"
    if processes == 1:
        train(location, folder, arguments)
    else:
        spawn(flags(location, folder, arguments), processes)
    return weights(folder), figures(records(folder, "results")[-1])


@pytest.fixture(scope="module")
def expected(kinds, tmp_path_factory):
    return {n: fit(kinds["plain"], tmp_path_factory.mktemp("run"), n) for n in (1, 2)}


# Only where ranks share a copy of the audio does their number matter to a source.
@pytest.mark.parametrize(
    ("kind", "processes"), [(kind, 2 if kind in ("kaldi", "tar.gz", "s3") else 1) for kind in KINDS]
)
def test_a_run_equals_that_on_plain_files_also_when_resumed(
    kinds, expected, tmp_path, kind, processes
):
    for _ in range(2):
        found, scores = fit(kinds[kind], tmp_path, processes)
        assert_identical(found, expected[processes][0])
        assert scores == expected[processes][1]
        unfinish(tmp_path, keep_step=2)
    assert "Resuming from step 2" in (tmp_path / "out.log").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pack_holds_the_same_clips(kinds, tmp_path, kind):
    assert run("pack", [kinds[kind], f"--output={tmp_path}"])["num_samples"] == CLIPS
    report = call("check", [str(tmp_path), "--val-data", kinds["plain"]], "open-clap check")
    assert report["plain/num_shared"] == CLIPS and json.dumps(report["num_silent"]) == "0"
    packed, plain = open_source(tmp_path), open_source(kinds["plain"])
    assert all(packed.annotations(n) == plain.annotations(n) for n in range(CLIPS))

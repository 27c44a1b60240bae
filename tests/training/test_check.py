import json

import numpy as np
import pytest

from tests.support.ranks import spawn
from tests.support.runs import launch
from tests.support.sounds import tone, write_wav
from tests.support.sources import write_files


def test_the_report_has_every_figure_and_names_every_problem(tmp_path):
    for name, (hertz, seconds, rate) in {"a": (200, 1, 8000), "b": (300, 2, 16000)}.items():
        for copy in ("", "-copy"):
            write_wav(tmp_path / f"{name}{copy}.wav", tone(hertz, seconds, rate), rate)
    write_wav(tmp_path / "silent.wav", np.zeros((4000, 2)), 8000)
    rows = ["a.wav,one", "a.wav,one two three", "a-copy.wav,one", "b.wav,x y", "silent.wav,z"]
    rows += ["broken.wav,x", "gone\x1b.wav,x", "b.wav,"]
    files = {"train.csv": "\n".join(["audio,caption", *rows]), "broken.wav": "<html>"}
    write_files(tmp_path, files | {"dev.csv": "audio,label\nb-copy.wav,tone"})

    result = launch(
        [tmp_path / "train.csv", "--val-data", tmp_path / "dev.csv"], 1, "training.check"
    )
    expected = {
        **{"num_samples": 4, "num_bad": 3, "num_absent": 1, "num_silent": 1, "num_duplicates": 1},
        "hours": pytest.approx(4.5 / 3600),
        "seconds": {"min": 0.5, "median": 1, "max": 2},
        "sample_rates": {"8000": 3, "16000": 1},
        "channels": {"1": 3, "2": 1},
        "caption_words": {"min": 1, "median": 1, "max": 3},
        **{
            "num_captions": 5,
            "num_distinct_captions": 4,
            "dev/num_samples": 1,
            "dev/num_shared": 1,
        },
    }
    assert {key: json.loads(result.stdout)[key] for key in expected} == expected
    for words in (
        "broken.wav: Invalid data",
        "line 8: gone",
        "line 9: has no caption",
        "b-copy.wav is",
    ):
        assert words in result.stderr
    assert "\x1b" not in result.stderr


def test_a_mistake_gives_one_line_and_exit_code_2():
    result = spawn(["absent.csv"], module="training.check", status=2)
    assert result.stderr == "error: absent.csv: no such file or folder\n"

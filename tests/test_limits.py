"""A full disk, a huge sample and endless nesting each get one message."""

import json
import re
import resource
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.io import wavfile

import open_clap
from open_clap import AudioError, InputError
from open_clap.io.formats import MAX_DEPTH, parse_json, strict_json
from tests.support import evaluations
from tests.support.models import tiny_model
from tests.support.runs import assert_identical, train, unfinish, weights
from tests.support.sounds import tone, write_sounds
from tests.support.sources import open_source
from training.cli.main import main
from training.settings.flags import parse_settings


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([*map(str, arguments)])
    return capsys.readouterr().err.strip().splitlines()[-1]


def test_a_run_on_a_full_disk_names_the_file_and_goes_on_once_there_is_room(
    table, tmp_path, capsys
):
    train(table, whole := tmp_path / "whole")
    run = tmp_path / "run"
    with files_of_at_most(1000), pytest.raises(InputError, match=r"cannot write .*File too large"):
        train(table, run)
    train(table, run)
    unfinish(run, keep_step=6)
    with files_of_at_most(50_000), pytest.raises(InputError, match="run/model: File too large"):
        train(table, run)
    assert not list(run.glob("*model*"))

    (run / "out.log").write_bytes(bytes(5_000_000))
    with files_of_at_most(5_000_000):
        train(table, run)
    assert len(re.findall("warning: cannot write .*out.log", capsys.readouterr().err)) == 1
    assert_identical(weights(run), weights(whole))


def test_embed_on_a_full_disk_keeps_the_earlier_file(model_folder, table, tmp_path, capsys):
    np.savez(output := tmp_path / "out.npz", texts=["earlier"], embeddings=np.ones((1, 2)))
    arguments = ["--pretrained", model_folder, table.parent, "--output", output]
    with files_of_at_most(1000):
        assert refusal(capsys, "embed", *arguments).endswith(f"{output}: File too large")
    assert [*tmp_path.iterdir()] == [output] and np.load(output)["texts"] == ["earlier"]


@pytest.mark.parametrize("form", ["open_clap", "onnx"])
def test_export_on_a_full_disk_leaves_nothing(model_folder, tmp_path, capsys, form):
    arguments = ["--pretrained", model_folder, "--format", form, "--output", tmp_path / "out"]
    with files_of_at_most(20_000):
        assert refusal(capsys, "export", *arguments).endswith("out: File too large")
    assert not [*tmp_path.iterdir()]


def test_a_clip_with_a_huge_sample_is_named_and_the_others_are_scored(
    model_folder, tmp_path, capsys, caplog
):
    table, samples = write_sounds(tmp_path, clips=20), tone(440, 1, 16000)
    samples[100] = 1e30
    wavfile.write(tmp_path / "7.wav", 16000, samples)
    result = evaluations.run("retrieval", f"--pretrained {model_folder} --val-data {table}")
    assert (result["sounds/num_samples"], result["sounds/num_bad"]) == (19, 1)
    capsys.readouterr()
    main(["classify", "--pretrained", str(model_folder), str(tmp_path), "--labels", "a", "b"])
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert len(result["results"]) == 19 and "7.wav: has a sample of 1e+30" in caplog.text
    with pytest.raises(AudioError, match=r"has a sample of 1e\+30"):
        open_clap.load(model_folder).embed_audio(samples, sample_rate=16000)


@pytest.mark.parametrize("amodel", ["spectrogram-transformer", "HTSAT-nano", "PANN-nano"])
def test_the_loudest_clip_that_is_taken_has_a_finite_embedding(amodel):
    loudest = np.full(16000, 2.0**32, "f")
    assert tiny_model(amodel=amodel).embed_audio(loudest, sample_rate=16000).isfinite().all()


def test_json_that_we_print_has_null_for_what_is_not_a_number():
    assert strict_json({"a": [float("nan"), -float("inf"), 0.1]}) == '{"a": [null, null, 0.1]}'


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("kind", [str, str.encode])
def test_json_may_be_nested_up_to_the_limit(kind):
    assert parse_json(kind(nested(MAX_DEPTH))) == json.loads(nested(MAX_DEPTH))
    with pytest.raises(ValueError, match="nested more than 50 deep"):
        parse_json(kind(nested(MAX_DEPTH + 1)))


@pytest.mark.parametrize(("name", "form"), [("t.jsonl", "{}\n"), ("t.json", "[{}]")])
@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_table_with_a_bottomless_cell_is_refused(tmp_path, name, form, depth):
    row = f'{{"audio": "a.wav", "caption": {nested(depth)}}}'
    (tmp_path / name).write_text(form.format(row))
    with pytest.raises(InputError, match="nested more than 50 deep"):
        open_source(tmp_path / name)


LEVELS = ", ".join(f"k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(f"prompt: {nested(5000)}", "nested more than 50 deep", id="deep"),
        pytest.param(f"callbacks: [{{class: a.py:A, k0: &a0 x, {LEVELS}}}]", "aliases", id="wide"),
        pytest.param("callbacks: &a [*a]", "aliases repeat", id="endless"),
    ],
)
def test_a_config_without_bounds_is_refused(tmp_path, text, message):
    (path := tmp_path / "config.yml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_settings(["--config", str(path)])

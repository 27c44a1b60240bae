"""The README's and the guides' commands run as written, and the site builds."""

import csv
import json
import re
import runpy
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

import pytest

import open_clap
from open_clap.errors import flag
from tests.support import readme
from tests.support.models import FUSED, tiny_model
from tests.support.ranks import spawn
from tests.support.runs import ROOT, snapshot
from training.cli.main import call
from training.settings.config_file import read_config_file
from training.settings.schema import NESTED, TYPES

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *GUIDES]
SHORTER = ["--max-steps=2", "--global-batch-size=4", "--report-to=none", "--workers=0"]
# In place of published weights and full-size towers.
TINY = {
    "distill": "--min-views=40",
    "distill-text": "--tmodel=text-transformer --text-depth=1",
    "htsat-tiny-roberta": "--amodel=small-cnn --audio-width=8 --tmodel=text-transformer",
}


def run(words):
    """Do what a shell would, at a small size. Only torchrun's commands get processes."""
    processes = int(words[words.index("--nproc-per-node") + 1]) if words[0] == "torchrun" else 1
    name, *arguments = words[words.index("-m") + 1 :] if processes > 1 else words[1:]
    if name in ("train", "training.main", "download"):
        pairs = pairwise(["", *arguments])
        arguments = [two[1] for two in pairs if "--batch-size" not in two] + SHORTER
        arguments += [flag for word in words for flag in TINY.get(word, "").split()]
    if processes > 1:
        return json.loads(spawn(arguments, processes, name).stdout)
    # A model of random weights is sure of nothing.
    return call(name, [re.sub(r"score>[\d.]+", "score>-1", one) for one in arguments], name)


def follow(page):
    """Return the commands' results. The tests of SLURM submit the README's sbatch line."""

    def shortened(name):
        return read_config_file(name) | {"max_steps": 2}

    results = {}
    for words in readme.commands(page):
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif "examples/get_samples.py" in words:
            readme.write_inputs(Path.cwd())
        elif words[0] == "python":
            with patch("training.settings.flags.read_config_file", shortened):
                readme.run_script(words[1:])
        elif words[0] == "sbatch":
            script = next(word for word in words if word.endswith(".sbatch"))
            assert (ROOT / script).is_file()
            results |= run(["open-clap", "train", *words[words.index(script) + 1 :]])
        elif words[0] != "source":
            results |= run(words)
    return results


def test_the_readme_and_then_each_guide_run_in_one_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    open_clap.save(tiny_model(), FUSED)
    results = follow(readme.TEXT)
    assert {"test/zero_shot_acc", "test/text_to_audio_R@1", "test/acc"} <= results.keys()
    exec("".join(readme.blocks("python")), names := {})
    assert (names["audio"].shape, names["text"].shape) == ((2, 16), (1, 16))
    assert sum(names["chances"].values()) == pytest.approx(1)

    samples, outputs = snapshot(Path("samples")), []
    listed = dict.fromkeys(re.findall(r"\((docs/guides/.*)\) \|", readme.TEXT))
    assert sorted(ROOT / one for one in listed) == GUIDES
    examples = [path.read_text() for path in ROOT.glob("examples/*.py")]
    for text in ((ROOT / one).read_text(encoding="utf-8") for one in listed):
        assert follow(text)
        for code in readme.blocks("python", text):
            if not any(code in example for example in examples):
                exec(code, {})
        outputs += re.findall(r"--output (\S+)", "".join(readme.blocks("sh", text)))
    assert all(Path(one).exists() for one in outputs) and len({*outputs}) == len(outputs)
    assert snapshot(Path("samples")) == samples


def test_the_samples_are_the_same_from_the_archives_and_from_a_folder(
    recordings, server, tmp_path, monkeypatch
):
    with (recordings / "esc10/all.csv").open() as file:
        rows = [*csv.DictReader(file)]
    labels = [*dict.fromkeys(row["label"] for row in rows)]
    with ZipFile(tmp_path / "a.zip", "w") as archive:
        for row in rows:
            name = f"ESC-10-a/{labels.index(row['label']) + 1:03} - Class/{Path(row['audio']).name}"
            archive.write(recordings / "esc10" / row["audio"], name)
        for path in recordings.glob("fsdd/audio/*"):
            archive.write(path, f"digits-b/recordings/{path.name}")
    with (tmp_path / "train.csv").open("w") as file:
        captions = (recordings / "captions/audiocaps.txt").read_text().splitlines()
        csv.writer(file).writerows([("audiocap_id", "caption"), *enumerate(captions)])
    script, found = runpy.run_path(ROOT / "examples/get_samples.py"), []
    script["main"].__globals__["DOWNLOADS"] = [f"{server.url}/{x}" for x in ("a.zip", "train.csv")]
    for source in ([], [f"--from={recordings}"]):
        (folder := tmp_path / str(len(source))).mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setattr("sys.argv", ["", "--per-class=3", *source])
        script["main"]()
        found.append({path: path.read_bytes() for path in Path("samples").rglob("*.*")})
    assert found[0] == found[1] and b"Piczak" in found[0][Path("samples/CREDITS.md")]
    assert len(found[0][Path("samples/general.csv")].splitlines()) == 1 + 30


def test_the_generated_pages_are_up_to_date():
    flags, api = ((ROOT / "docs" / f"{x}.md").read_text(encoding="utf-8") for x in ("flags", "api"))
    assert flags == runpy.run_path(ROOT / "docs/write_flags.py")["flag_reference"](), (
        "run `make docs`"
    )
    assert {*re.findall(r"^\| `(--[\w-]+)", flags, re.M)} == {*map(flag, TYPES.keys() - NESTED)}
    assert api == runpy.run_path(ROOT / "docs/write_api.py")["api_reference"](), "run `make docs`"


def test_the_site_builds_with_its_search_and_a_broken_link_fails_it(tmp_path):
    def build(root):
        command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True)

    assert (ended := build(ROOT)).returncode == 0, ended.stderr
    assert "--cache-frozen" in (tmp_path / "site/search/search_index.json").read_text()
    copy = shutil.copytree(
        ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "logs", "runs")
    )
    with (copy / "docs/limits.md").open("a") as page:
        page.write("\n[a](data.md#nowhere) [b](../nothing.py)\n")
    ended = build(copy)
    assert ended.returncode and "#nowhere" in ended.stderr and "nothing.py" in ended.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_in_the_repository_too(page):
    links = re.findall(r'(?:\]\(|src=")([^)"#]*)#?([^)"]*)', page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchors.count(anchor) == 1, (file, anchor)

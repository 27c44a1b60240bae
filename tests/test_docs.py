"""The README's and the guides' commands run as written, and the site builds."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from itertools import pairwise
from unittest.mock import patch

import pytest

import open_clap
from open_clap.errors import flag
from tests.support import readme
from tests.support.models import FUSED, tiny_model, tiny_roberta
from tests.support.ranks import spawn
from tests.support.runs import ROOT
from training.settings.config_file import read_config_file
from training.settings.schema import NESTED, TYPES

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *GUIDES]
SHORTER = ["--max-steps=2", "--global-batch-size=4", "--report-to=none"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder with the files that the pages name. Tests add a tiny "published" model."""
    readme.write_inputs(tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(words):
    """Start what a shell would, but from a process that has done the imports."""
    if words[0] == "open-clap":
        is_long = words[1] == "train" and "finetune" in words
        return spawn(words[1:] + SHORTER * is_long, module="open_clap")
    processes = int(words[words.index("--nproc-per-node") + 1]) if words[0] == "torchrun" else 1
    module, *arguments = words[words.index("-m") + 1 :]
    if module == "training.main":
        pairs = pairwise(["", *arguments])
        arguments = [two[1] for two in pairs if not {*two} & {"--epochs", "--batch-size"}] + SHORTER
    return spawn(arguments, processes, module)


def run_script(words):
    def shortened(name):
        return read_config_file(name) | {"max_steps": 2}

    with patch("training.settings.flags.read_config_file", shortened), patch("sys.argv", words):
        runpy.run_path(words[0], run_name="__main__")


def follow(page):
    """Return the commands' results. The tests of SLURM submit the README's sbatch line."""
    results = {}
    for words in readme.commands(page):
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "python" and words[1].endswith(".py"):
            run_script(words[1:])
        elif words[0] == "sbatch":
            script = next(word for word in words if word.endswith(".sbatch"))
            assert (ROOT / script).is_file()
            results |= json.loads(
                run(["python", "-m", "training.main", *words[words.index(script) + 1 :]]).stdout
            )
        elif words[0] not in ("source", "export", "scancel", "pip"):
            ended = run(words)
            assert "Warning" not in ended.stderr, ended.stderr
            results |= json.loads(ended.stdout)
    return results


def test_the_readmes_commands_run_in_turn(home):
    towers = {"amodel": "HTSAT-nano", "tmodel": tiny_roberta(home / "roberta")}
    open_clap.save(tiny_model(**towers, text_pooling="pooler"), home / FUSED)
    results = follow(readme.TEXT)
    assert {"test/zero_shot_acc", "test/text_to_audio_R@1", "test/acc"} <= results.keys()
    assert len(results["results"]) == 2 and "model.safetensors" in results["files"]

    exec("".join(readme.blocks("python")), names := {})
    assert (names["audio"].shape, names["text"].shape) == ((2, 16), (1, 16))
    assert sum(names["chances"].values()) == pytest.approx(1)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.stem)
def test_a_guides_commands_run_in_turn(home, guide):
    text = guide.read_text(encoding="utf-8")
    open_clap.save(tiny_model(), home / FUSED)
    if guide.stem == "evaluate":
        open_clap.save(tiny_model(), home / "runs/tuned")
    results, names = follow(text), {}
    examples = [path.read_text() for path in ROOT.glob("examples/*.py")]
    for code in readme.blocks("python", text):
        if not any(code in example for example in examples):
            exec(code, names)
    outputs = re.findall(r"--(?:output|logs) (\S+)", "".join(readme.blocks("sh", text)))
    assert results and outputs and all((home / one).exists() for one in outputs)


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

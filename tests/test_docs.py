import json
import re
import subprocess

import pytest

from open_clap.errors import flag
from tests.support import readme
from tests.support.models import FUSED
from tests.support.ranks import spawn
from tests.support.runs import ROOT
from training.flag_reference import flag_reference
from training.settings.schema import NESTED, TYPES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORTER = ["--max-steps=1", "--global-batch-size=2", "--no-val-at-start"]


def run(words):
    """Start what a shell would, but from a process that has done the imports."""
    if words[0] == "open-clap":
        return spawn(words[1:], module="open_clap")
    processes = int(words[words.index("--nproc-per-node") + 1]) if words[0] == "torchrun" else 1
    module, *arguments = words[words.index("-m") + 1 :]
    return spawn(arguments + SHORTER * (module == "training.main"), processes, module)


@pytest.mark.big
def test_the_readmes_commands_run_in_turn(published, tmp_path, monkeypatch):
    """The tests of SLURM submit its sbatch line."""
    published(FUSED)
    readme.write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    results = {}
    for words in readme.commands():
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] not in ("source", "sbatch"):
            ended = run(words)
            assert "Warning" not in ended.stderr, ended.stderr
            results |= json.loads(ended.stdout)
    assert {"test/zero_shot_acc", "test/text_to_audio_R@1", "test/acc"} <= results.keys()
    assert len(results["results"]) == 2 and "model.safetensors" in results["files"]

    exec("".join(readme.blocks("python")), names := {})
    assert (names["audio"].shape, names["text"].shape) == ((2, 512), (1, 512))
    assert sum(names["chances"].values()) == pytest.approx(1)


def test_the_flag_reference_is_up_to_date():
    text = (ROOT / "docs" / "flags.md").read_text(encoding="utf-8")
    assert text == flag_reference(), "run `make docs`"
    assert {*re.findall(r"^\| `(--[\w-]+)", text, re.M)} == {*map(flag, TYPES.keys() - NESTED)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^)"#]*)#?([^)"]*)', page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchors.count(anchor) == 1, (file, anchor)

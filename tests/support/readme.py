"""The commands of the README and the guides, and a folder with the files that they name."""

import re
import runpy
import shlex
from contextlib import chdir
from unittest.mock import patch

from tests.support.runs import ROOT

TEXT = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language, text=TEXT):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def commands(text=TEXT):
    lines = "".join(blocks("sh", text)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def run_script(words):
    with patch("sys.argv", words):
        return runpy.run_path(str(ROOT / words[0]), run_name="__main__")


def write_inputs(folder):
    with chdir(folder):
        run_script(["examples/get_samples.py", "--synthetic", "--per-class=4"])

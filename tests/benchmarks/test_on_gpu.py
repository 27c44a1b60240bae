import json
import re
import time

from benchmarks import on_gpu
from tests.support.runs import ROOT


def test_it_names_every_file_that_has_a_gpu_test():
    uses_a_gpu = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bdevice\b")
    files = [
        path for path in ROOT.glob("tests/**/test_*.py") if uses_a_gpu.search(path.read_text())
    ]
    named = [ROOT / name for name in on_gpu.TESTS.split()]
    assert files and not [one for one in files if not any(map(one.is_relative_to, named))]


def test_a_part_that_fails_or_hangs_costs_the_later_ones_nothing(tmp_path, monkeypatch):
    programs = {"fails": "exit('no')", "hangs": "import time; time.sleep(99)", "ends": "print(7)"}
    shares = {"fails": 500, "hangs": 1, "ends": 500}
    parts = {name: on_gpu.Part(f'-c "{text}"', shares[name]) for name, text in programs.items()}
    monkeypatch.setattr(on_gpu, "PARTS", parts)
    assert not on_gpu.run_parts([*parts], {}, tmp_path, time.monotonic() + 200)
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    found = [(result["ending"], result["last_line"]) for result in results]
    assert found == [("failed", "no"), ("ran out of time", ""), ("passed", "7")]

import json
import shutil
import subprocess
import sys

from tests.support.runs import ROOT, launch


def test_the_wheel_runs_the_demo_outside_the_checkout_and_offline(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "logs", "runs")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    assert {path.name for path in site.glob("*/__init__.py") for path in [path.parent]} == {
        "open_clap",
        "training",
    }
    for shipped in ("configs/demo.yaml", "slurm/train.sbatch", "slurm/job.sh"):
        assert (site / "training" / shipped).is_file()

    env = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    result = launch(["--config=demo", "--max-steps=100"], env=env, cwd=tmp_path)
    (run,) = (tmp_path / "logs").iterdir()
    assert "<audio" in (run / "report.html").read_text()
    assert "git_commit: null" in (run / "config.yaml").read_text(), "it ran the checkout's code"
    assert json.loads(result.stdout)["held-out/text_to_audio_R@10"] > 5 * 10 / 240


def test_the_library_stands_alone_and_imports_lazily():
    code = (
        "import pkgutil, sys, importlib, open_clap\n"
        "for module in pkgutil.walk_packages(open_clap.__path__, 'open_clap.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*sys.modules)\n"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "open_clap.towers.htsat" in modules
    assert not {"training", "transformers", "av", "soxr"} & set(modules)

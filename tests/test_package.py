import ast
import json
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
    result = launch(
        ["--config=demo", "--max-steps=100", "--global-batch-size=24"], env=env, cwd=tmp_path
    )
    (run,) = (tmp_path / "logs").iterdir()
    assert "<audio" in (run / "report.html").read_text()
    assert "git_commit: null" in (run / "config.yaml").read_text(), "it ran the checkout's code"
    assert json.loads(result.stdout)["held-out/text_to_audio_R@10"] > 5 * 10 / 240


def test_the_library_stands_alone_and_imports_lazily():
    code = (
        "import pkgutil, sys, importlib, open_clap\n"
        "for module in pkgutil.walk_packages(open_clap.__path__, 'open_clap.'):\n"
        "    'integrations.' in module.name or importlib.import_module(module.name)\n"
        "print(*sys.modules)\n"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "open_clap.towers.htsat" in modules
    assert not {"training", "transformers", "av", "soxr", "mteb", "pyarrow"} & set(modules)


def test_every_import_is_declared_and_no_version_is_capped():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + [one for x in extras if x != "dev" for one in extras[x]]
    requirements = [Requirement(text) for text in listed]
    assert {limit.operator for one in requirements for limit in one.specifier} == {">="}

    imported = set()
    for path in [*ROOT.glob("open_clap/**/*.py"), *ROOT.glob("training/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    # Triton comes with torch, and psutil with Horovod, which is built by a script.
    imported -= {*sys.stdlib_module_names, "open_clap", "training", "horovod", "psutil", "triton"}
    declared, providers = {one.name for one in requirements}, packages_distributions()
    assert "soxr" in imported
    assert not [m for m in imported if declared.isdisjoint(map(canonicalize_name, providers[m]))]

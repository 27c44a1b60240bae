"""The CUDA path gives the CPU's numbers, on a null GPU that computes only when the host waits."""

import json
from functools import cache
from itertools import count
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import open_clap
from tests.support.models import tiny_model
from tests.support.ranks import PLAIN, spawn
from tests.support.runs import flags, unfinish
from tests.support.sounds import write_sounds

# Only the last step makes the host wait. Adam would blow up gradients that are only rounding.
QUIET = "--log-every 100 --save-every 100 --val-frequency 0 --optimizer sgd --lr 0.01 --bootstrap 0"
COMMON = f"{QUIET} --text-max-length 48"
HTSAT = "--amodel HTSAT-nano --tmodel {steady} --drop-path 0 --global-batch-size 3 --max-steps 4"
# In 16 bits, one of a ReLU's few units may fall on its other side.
HTSAT += " --projection linear"
EVERYTHING = "--micro-batch-size 5 --freeze-text-after 1 --ema-decay 0.5 --val-data {few}"
ORDERS = ("late", "early")


class Run(NamedTuple):
    values: dict
    """By name, all that is compared: the steps' results, the scores, and the saved weights."""
    log: str


def differences(found, expected):
    """Return how far each value is off, as a share of its size."""
    assert found.values.keys() == expected.values.keys()
    shares = {}
    for name, value in expected.values.items():
        other = found.values[name]
        # A skipped step's loss is no number on either side.
        errors = torch.where(value.isfinite() | other.isfinite(), other - value, 0)
        share = errors.norm() / (value.nan_to_num(0, 0, 0).norm() + 1e-3)
        shares[name] = share.nan_to_num(torch.inf).item()
    return shares


def assert_close(found, expected, tolerance=1e-4):
    assert not {n: share for n, share in differences(found, expected).items() if share > tolerance}
    assert "going on without" not in found.log


@pytest.fixture(scope="module")
def observe(computing_server, tmp_path_factory):
    """Run a command on the CPU or, given an order of the streams, on the null GPU."""
    folders = (tmp_path_factory.mktemp(f"run-{number}") for number in count())

    def run(arguments, order=None, processes=1, command="training.main", output=None, **env):
        folder = next(folders)
        output = output or folder / "run"
        arguments = [*arguments, f"--output={output}", f"--device={'cuda' if order else 'cpu'}"]
        env |= {"COMMAND": command, "RESULTS": str(folder / "steps.json")}
        env |= {"NULL_GPU_ORDER": order, "NULL_GPU_COUNT": "2"} if order else {}
        server = computing_server if order else PLAIN
        result = spawn(arguments, processes, "tests.null_gpu.observed", 0, env, server)
        steps = json.loads((folder / "steps.json").read_text())
        kinds = "loss", "grad_norm", "skipped", "scale"
        numbers = {f"{k} {n}": x for n in steps for k, x in zip(kinds, steps[n], strict=True)}
        numbers |= {n: x for n, x in json.loads(result.stdout).items() if isinstance(x, float)}
        values = {name: torch.tensor(float(number)) for name, number in numbers.items()}
        for path in output.glob("model*/*.safetensors"):
            tensors = load_file(path).items()
            values |= {f"{path.parent.name}/{name}": one.float() for name, one in tensors}
        return Run(values, result.stderr)

    return run


@pytest.fixture(scope="module")
def tiny(table, steady_roberta, roberta, tmp_path_factory):
    """Make the arguments of a tiny run."""
    few = write_sounds(tmp_path_factory.mktemp("few"), clips=6)
    names = {"steady": steady_roberta, "roberta": roberta, "few": few}
    return lambda extra="": flags(table, "unused", f"{COMMON} {extra.format(**names)}")


@pytest.fixture(scope="module")
def on_the_cpu(observe, tiny):
    return cache(lambda extra="", **env: observe(tiny(extra), **env))


@pytest.mark.parametrize(
    ("on_gpu", "processes", "chosen", "order"),
    [
        ("--no-cuda-graphs", 1, "no CUDA graphs", "late"),
        ("--workers 1", 1, "Speed-ups: CUDA graphs", "early"),
        ("--workers 1", 2, "Speed-ups: CUDA graphs", "late"),
        ("--parallel fsdp", 2, "FSDP2 moves the weights", "late"),
    ],
)
def test_uneven_micro_batches_freezing_averaging_and_evaluation(
    observe, tiny, on_the_cpu, on_gpu, processes, chosen, order
):
    arguments = tiny(f"{EVERYTHING} {on_gpu}")
    run = observe(arguments, order, processes, EVENTS="keep_the_last_outputs")
    assert chosen in run.log and {"loss 6", "model-ema/logit_scale_a"} <= run.values.keys()
    assert_close(run, on_the_cpu(EVERYTHING))


@pytest.mark.parametrize(
    ("precision", "events", "tolerance", "order"),
    [("bf16", "", 0.05, "early"), ("amp", "small_loss_scale overflow_in_step_3", 0.01, "late")],
)
def test_16_bits_with_our_kernels(observe, tiny, on_the_cpu, precision, events, tolerance, order):
    """Against float32, so that the CPU's own rounding is not part of the difference."""
    run = observe(tiny(f"{HTSAT} --precision {precision}"), order, EVENTS=events)
    assert "Speed-ups: kernels, CUDA graphs" in run.log
    expected = on_the_cpu(HTSAT, EVENTS=events.removeprefix("small_loss_scale")).values
    if events:
        assert run.values["skipped 3"] == 1
        expected = expected | {
            f"scale {n + 1}": s for n, s in enumerate(torch.tensor([256.0, 512, 256, 256]))
        }
    assert_close(run, Run(expected, ""), tolerance)


@pytest.mark.parametrize("order", [*ORDERS, "mixed"])
def test_graphs_side_by_side_drop_the_units_that_plain_passes_do(observe, tiny, on_the_cpu, order):
    extra = "--amodel PANN-nano --tmodel {roberta} --global-batch-size 4 --micro-batch-size 2"
    extra += " --max-steps 3 --precision bf16 --clip-seconds 0.3 --text-max-length 32"
    plain = on_the_cpu(extra, order="late", FAULTS="no_recording")
    assert plain.log.count("as planned") == 2
    assert_close(observe(tiny(extra), order), plain, tolerance=1e-6)


def test_a_resumed_run_goes_on_as_the_cpus_unbroken_one(observe, tiny, on_the_cpu, tmp_path):
    extra = "--optimizer adamw --lr 1e-3 --eps 1e-4 --ema-decay 0.5 --save-every 3"
    expected = on_the_cpu(extra)
    assert_close(observe(tiny(extra), "early", output=tmp_path), expected)
    unfinish(tmp_path, keep_step=3)
    resumed = observe(tiny(extra), "late", output=tmp_path)
    later = {n: one for n, one in expected.values.items() if not n.endswith((" 1", " 2", " 3"))}
    assert_close(resumed, Run(later, ""))


@pytest.mark.parametrize(
    ("recipe", "processes"),
    [
        ("distill --audio-width 32 --clip-seconds 0.5 --min-views 50", 2),
        (
            "distill-text --tmodel text-transformer --text-width 16 --no-freeze-text",
            1,
        ),
    ],
)
def test_a_student(observe, table, model_folder, recipe, processes):
    arguments = f"--config {recipe} --teacher {model_folder} --train-data {table} {QUIET}".split()
    arguments += [
        "--max-steps",
        "3",
        "--global-batch-size",
        "4",
        "--precision",
        "fp32",
        "--workers",
        "0",
    ]
    expected, found = (
        Run({n: one for n, one in run.values.items() if "per_second" not in n}, run.log)
        for run in (observe(arguments), observe(arguments, "late", processes))
    )
    assert "Speed-ups: CUDA graphs" in found.log and "student/parameters" in found.values
    assert_close(found, expected)


@pytest.mark.parametrize("recipe", ["finetune-frozen", "finetune --freeze-audio-layers 1"])
def test_fine_tuning_with_an_anchor(observe, table, model_folder, recipe):
    given = f"--config {recipe} --pretrained {model_folder} --train-data {table} {QUIET}"
    given += " --anchor 30 --max-steps 3 --warmup 1 --global-batch-size 4"
    given += " --precision fp32 --workers 0"
    expected = observe(arguments := given.split())
    assert_close(observe(arguments, "late"), expected)
    assert max(differences(observe([*arguments, "--anchor", "0"]), expected).values()) > 1e-3


def test_the_probe(observe, table, tmp_path):
    open_clap.save(tiny_model(), tmp_path / "model")
    arguments = [f"--pretrained={tmp_path}/model", f"--train-data={table}", f"--val-data={table}"]
    arguments += f"{QUIET} --max-steps 4 --global-batch-size 8 --precision fp32 --workers 0".split()
    expected, *runs = (
        observe(arguments, o, command="training.linear_probe") for o in (None, *ORDERS)
    )
    for run in runs:
        assert "Speed-ups: CUDA graphs" in run.log and "sounds/acc" in run.values
        assert_close(run, expected)


def test_graphs_follow_a_new_buffer_a_new_momentum_and_a_new_lora_scale(observe, tiny, on_the_cpu):
    extra = f"{HTSAT} --lora-rank 2 --lora-towers text --lr 0.1 --max-steps 5"
    events = {"EVENTS": "change_a_tower_in_steps_2_to_4"}
    # The new scale is thirty times the old, and so magnifies the rounding.
    assert_close(observe(tiny(extra), "late", **events), on_the_cpu(extra, **events), 1e-3)


def test_compiled_code_within_graphs(observe, tiny, on_the_cpu):
    """Inductor's own kernels, in Triton's interpreter, for sizes that vary."""
    extra = "--amodel patch-transformer --drop-tokens 0.5 --drop-tokens-until 1 --max-steps 3"
    extra += " --global-batch-size 3 --freeze-text"
    run = observe(tiny(f"{extra} --compile"), "late")
    assert "Speed-ups: compiling, CUDA graphs" in run.log
    assert_close(run, on_the_cpu(extra))


def test_real_speech_on_one_rank_and_on_two(observe, recordings):
    arguments = ["--config=small", f"--train-data={recordings}/fsdd/train.csv", "--max-steps=3"]
    arguments += ["--precision", "fp32", "--warmup", "2", "--workers", "1", "--no-examples"]
    arguments += ["--global-batch-size", "8"]
    runs = [observe(arguments, *how) for how in ((None, 1), ("late", 1), ("early", 2))]
    expected, *found = (
        Run({n: one for n, one in run.values.items() if "/" not in n}, run.log) for run in runs
    )
    for run in found:
        assert "Speed-ups: CUDA graphs" in run.log and "grad_norm 3" in run.values
        assert_close(run, expected)


@pytest.mark.parametrize(
    ("faults", "extra", "order", "processes"),
    [
        ("no_wait_event", "", "late", 1),
        ("no_record_stream", "", "early", 1),
        ("ring_reused_early", "", "late", 1),
        ("stale_static_input no_replay_check", "", "late", 1),
        ("empty_backward_graph no_replay_check", "", "late", 1),
        ("towers_share_pool_and_stream", "", "late", 1),
        ("exchange_does_not_wait", "", "late", 2),
        pytest.param(
            *("old_graphs_are_left_to_the_collector", EVERYTHING, "late", 1),
            marks=pytest.mark.skipif(torch.__version__ < "2.12", reason="harmless in torch 2.11"),
        ),
    ],
)
def test_the_comparison_finds_a_planted_fault(
    observe, tiny, on_the_cpu, faults, extra, order, processes
):
    try:
        run = observe(tiny(extra), order, processes, FAULTS=faults)
    except AssertionError as failure:
        # A wrong index or a freed address ends the run, as on a GPU.
        assert "null GPU: the device failed" in str(failure)
    else:
        assert "going on without" not in run.log
        assert max(differences(run, on_the_cpu(extra)).values()) > 1e-2


@pytest.mark.parametrize(
    ("fault", "extra", "warning"),
    [
        ("stale_static_input", "", "its replay differs from a plain pass"),
        ("empty_backward_graph", "", "its replay differs from a plain pass"),
        ("smallest_graph_is_off", "", "its replay differs from a plain pass"),
        ("window_kernel_ignores_seams", HTSAT, "attention kernel differs from its reference"),
    ],
)
def test_a_run_finds_a_fault_itself_and_goes_on_rightly(
    observe, tiny, on_the_cpu, fault, extra, warning
):
    more = " --precision amp" * bool(extra)
    events = "small_loss_scale" * bool(extra)
    run = observe(tiny(extra + more), "late", FAULTS=fault, EVENTS=events)
    shares = differences(run, on_the_cpu(extra, EVENTS="") if extra else on_the_cpu(extra))
    assert warning in run.log
    assert max(shares[name] for name in shares if "scale " not in name) < (1e-2 if extra else 1e-4)

"""The CUDA path runs, with few launches and no waiting. This says nothing of values or of time."""

import json
import random
import shutil

import pytest

import open_clap
from tests.support.manual import write_terms
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.runs import column, flags, records, saved_steps
from tests.support.sounds import tone, write_wav

QUIET = "--log-every 100 --save-every 1000 --val-frequency 0"


@pytest.fixture
def gpu_flags(table, tmp_path, roberta):
    def make(extra="", data=table):
        common = f"--device auto --precision auto --amodel HTSAT-nano --tmodel {roberta} {QUIET}"
        return flags(data, tmp_path / "run", f"{common} {extra}")

    return make


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Captions and clips whose lengths change greatly from one batch of four to the next."""
    folder, draw = tmp_path_factory.mktemp("uneven"), random.Random(0)
    for clip in range(32):
        write_wav(
            folder / f"{clip}.wav", tone(300, draw.choice([0.1, 0.2, 0.3, 1.5]), 16000), 16000
        )
        (folder / f"{clip}.txt").write_text("dog " * draw.choice([1, 1, 3, 12, 40, 100]))
    return folder


@pytest.mark.big
def test_the_recipe_takes_few_launches_and_never_waits(
    on_null_gpu, recordings, published, tmp_path
):
    published("roberta-base")
    recipe = ["--config=htsat-tiny-roberta", "--train-data", recordings / "esc30" / "all.csv"]
    recipe += ["--train-where=split=train,test"]
    arguments = [*recipe, "--output", tmp_path / "run", "--save-frequency=0", "--workers=3"]
    run = on_null_gpu(arguments, 2, LAST_STEP=5)
    assert "Speed-ups: kernels, CUDA graphs; no compiling (it pays from" in run.stderr
    assert "going on without" not in run.stderr
    assert run.launches() <= 300
    assert run.after_warm_up("graph_launches") == 3 * 4 * 2
    assert run.after_warm_up("syncs") == run.after_warm_up("unpinned_bytes") == 0
    assert all(total["pinned_bytes"] <= 576 << 20 for total in run.totals)


@pytest.mark.parametrize(
    ("card", "extra", "processes", "precision", "chosen"),
    [
        ("H100", "--precision amp --freeze-text --grad-clip-norm 1", 1, "amp", "kernels, CUDA"),
        ("A100", "--micro-batch-size 4 --optimizer muon", 2, "bf16", "kernels, CUDA graphs"),
        ("T4", "--multi-positive --mixup", 2, "amp", "CUDA graphs; no kernels (they need a GPU"),
        ("V100", "--micro-batch-size 5 --lora-rank 2", 1, "amp", "CUDA graphs; no kernels"),
        ("H100", "--use-bn-sync", 2, "bf16", "no graph of the audio tower (--use-bn-sync"),
        ("H100", "--grad-checkpointing --no-kernels", 1, "bf16", "no kernels (turned off)"),
    ],
)
def test_steps_never_wait(on_null_gpu, gpu_flags, card, extra, processes, precision, chosen):
    run = on_null_gpu(gpu_flags(extra), processes, card=card, LAST_STEP=4)
    assert chosen in run.stderr and f"parameters to train, {precision}" in run.stderr
    assert "going on without" not in run.stderr
    assert run.after_warm_up("syncs") == run.after_warm_up("graphs") == 0


@pytest.mark.parametrize("extra", ["--micro-batch-size 4 --precision amp", "--parallel fsdp"])
def test_users_terms_never_wait_either(on_null_gpu, gpu_flags, tmp_path, extra):
    run = on_null_gpu(gpu_flags(f"--config {write_terms(tmp_path, 128)} {extra}"), 2, LAST_STEP=4)
    assert "going on without" not in run.stderr
    assert run.after_warm_up("syncs") == run.after_warm_up("unpinned_bytes") == 0


def test_terms_on_tokens_and_stored_outputs_never_wait(on_null_gpu, gpu_flags, tmp_path):
    (config := tmp_path / "terms.yaml").write_text("losses: [nested, caption, self-distillation]")
    patches = f"--config {config} --amodel patch-transformer --drop-tokens 0.5 --ema-decay 0.9"
    cached = f"--freeze-audio --cache-frozen --cache-views 2 --output {tmp_path / 'cached'}"
    for extra in (patches, cached):
        run = on_null_gpu(gpu_flags(extra), 2, LAST_STEP=4)
        assert "CUDA graphs" in run.stderr and "going on without" not in run.stderr
        assert run.after_warm_up("syncs") == run.after_warm_up("unpinned_bytes") == 0


@pytest.mark.parametrize(("extra", "processes"), [("--precision amp", 1), ("--parallel fsdp", 2)])
def test_frames_and_order_never_wait(on_null_gpu, gpu_flags, table, tmp_path, extra, processes):
    (config := tmp_path / "terms.yaml").write_text("losses: [infonce, frames, order]")
    scenes = f"scenes:{table}::where=label=low_hum"
    extra += f" --config {config} --micro-batch-size 4 --max-steps 4"
    extra += f" --examples --val-data {scenes}"
    run = on_null_gpu(gpu_flags(extra, f"scenes:{table}"), processes)
    assert "Speed-ups: kernels; no compiling" in run.stderr and "no CUDA graphs" in run.stderr
    assert run.after_warm_up("syncs") == run.after_warm_up("unpinned_bytes") == 0
    assert json.loads(run.stdout)["sounds-scenes/num_samples"] == 16


@pytest.mark.parametrize(
    ("extra", "processes"),
    [
        ("--enable-fusion --clip-seconds 0.3 --ema-decay 0.9 --precision amp --clap-mlploss", 1),
        ("--parallel fsdp --micro-batch-size 4 --optimizer muon", 2),
    ],
)
def test_evaluating_saving_and_resuming(on_null_gpu, gpu_flags, table, tmp_path, extra, processes):
    extra += f" --tmodel text-transformer --examples --val-data {table} --bootstrap 0 --workers 1"
    arguments = gpu_flags(f"{extra} --max-steps 5 --save-every 3")
    first, folder = on_null_gpu(arguments, processes), tmp_path / "run"
    for _, before, saving, after in first.steps:
        assert before["syncs"] == after["syncs"] == 0 and 0 < saving["syncs"] < 10
    assert json.loads(first.stdout)["sounds/num_samples"] == 48
    assert "mfu_rated" in records(folder)[-1] and saved_steps(folder) == [3, 5]

    shutil.rmtree(folder / "model")
    shutil.rmtree(folder / "checkpoints" / "step_000000005")
    assert "Resuming from step 3" in on_null_gpu(arguments, processes).stderr
    assert column(folder, "step") == [5] and open_clap.load(folder)


@pytest.mark.parametrize(
    "extra",
    [
        "--amodel spectrogram-transformer --compile --no-cuda-graphs --freeze-audio",
        "--amodel spectrogram-transformer --tmodel text-transformer",
        "--amodel PANN-nano",
        "--amodel patch-transformer --patch-frames 2 --drop-tokens 0.5 --drop-tokens-until 1",
    ],
)
def test_lengths_cause_no_compiling_or_recording_after_the_first_step(
    on_null_gpu, gpu_flags, uneven, extra
):
    run = on_null_gpu(
        gpu_flags(f"--global-batch-size 4 --max-steps 16 {extra}", uneven), LAST_STEP=16
    )
    compiles = "--compile" in extra
    assert run.steps[0][0]["compiled" if compiles else "graphs"] >= 2
    assert run.after_warm_up("compiled") == run.after_warm_up("graphs") == 0
    assert run.after_warm_up("graph_launches") == (0 if compiles else 4 * 14)
    assert "going on without" not in run.stderr


def test_freezing_a_tower_keeps_the_others_gradients_in_ddps_buckets(on_null_gpu, gpu_flags):
    (steps, _) = on_null_gpu(gpu_flags("--freeze-text-after 1 --max-steps 7"), 2, LAST_STEP=7).steps
    before, after = steps[3], steps[5]
    assert (before["graph_launches"], after["graph_launches"]) == (4, 3)
    assert after["kernels"] <= before["kernels"] and after["copies"] <= before["copies"]


def test_16_bit_files_cross_the_bus_in_16_bits(on_null_gpu, gpu_flags, uneven):
    run = on_null_gpu(gpu_flags("--data-filling repeat", uneven), LAST_STEP=6)
    assert 1 < run.steps[0][-1]["to_device_bytes"] / (12 * 16000 * 2) < 1.1


def test_the_probe_the_evaluations_and_embedding(on_null_gpu, table, tmp_path):
    open_clap.save(tiny_model(amodel="HTSAT-nano"), model := tmp_path / "model")
    scoring = ["--pretrained", model, "--val-data", table, "--bootstrap=0"]
    for number, extra in enumerate([[], ["--lp-freeze"]]):
        probe = [*scoring, "--train-data", table, "--max-steps=3", *extra]
        output = f"--output={tmp_path / str(number)}"
        run = on_null_gpu([*probe, output], 2, command="training.linear_probe")
        assert "sounds/acc" in json.loads(run.stdout)
        assert bool(run.totals[0]["graph_launches"]) == (not extra)
    for command, key in (("zero_shot", "zero_shot_acc"), ("retrieval", "text_to_audio_R@1")):
        run = on_null_gpu(scoring, 2, command=f"training.{command}", card="T4")
        assert f"sounds/{key}" in json.loads(run.stdout)
    embed = ["embed", table.parent, "--pretrained", model, "--output", tmp_path / "out.npz"]
    run = on_null_gpu([*embed, "--precision=bf16"], command="open_clap", FP32_PRECISION="ieee")
    assert json.loads(run.stdout)["num_embeddings"] == 48 and run.totals[0]["kernels"]


@pytest.mark.parametrize(
    ("fault", "name", "warning", "graph_launches"),
    [
        ({"NULL_GPU_BOOL": 0}, "kernels", "kernel differs from its reference", 0),
        ({"NULL_GPU_BOOL": 0}, "cuda-graphs", "its replay differs from a plain pass", 0),
        ({"FAULT": "read-on-host"}, "cuda-graphs", "a CUDA graph of the audio tower", 2),
        ({"TRITON_PTXAS_PATH": "/bin/false", "CC": "false"}, "compile", "without compiling", 4),
    ],
)
def test_a_speed_up_that_fails_is_dropped_unless_it_was_asked_for(
    on_null_gpu, gpu_flags, tmp_path, fault, name, warning, graph_launches
):
    extra = "--max-steps 5000 --tmodel text-transformer"
    if name == "compile":
        extra += " --no-kernels"
        fault = {**fault, "TRITON_CACHE_DIR": tmp_path, "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    else:
        extra += " --no-compile"
    run = on_null_gpu(gpu_flags(extra), LAST_STEP=3, **fault)
    assert warning in run.stderr and f"--no-{name} skips the try" in run.stderr
    assert run.steps[0][1]["graph_launches"] == graph_launches and run.steps[0][1]["kernels"]
    refused = on_null_gpu(gpu_flags(f"{extra} --{name}"), status=2, **fault).stderr
    assert f"error: --{name} failed: " in refused and "Traceback" not in refused
    assert "(--" not in refused


def test_graphs_give_way_to_a_hook_and_to_a_full_card(on_null_gpu, gpu_flags, tmp_path):
    run = on_null_gpu(gpu_flags(), FAULT="hook", LAST_STEP=6)
    assert "would not call the hooks" in run.stderr
    assert [step["graph_launches"] for step in run.steps[0][1:]] == [4, 2, 2, 2]
    run = on_null_gpu(gpu_flags(), NULL_GPU_MEMORY_GIB=2, LAST_STEP=3)
    assert "GiB of the GPU free" in run.stderr and run.after_warm_up("graph_launches") == 0


@pytest.mark.parametrize("extra", ["", "--no-cuda-graphs --micro-batch-size 3"])
def test_torchs_sanitizer_finds_no_race(on_null_gpu, gpu_flags, extra):
    run = on_null_gpu(gpu_flags(f"{extra} --global-batch-size 6"), FAULTS="sanitizer", LAST_STEP=3)
    assert "CSAN" not in run.stderr and "going on without" not in run.stderr


def test_torchs_sanitizer_finds_a_planted_race(on_null_gpu, gpu_flags):
    run = on_null_gpu(gpu_flags(), FAULTS="sanitizer no_wait_event", status=1)
    assert "CSAN detected a possible data race" in run.stderr


def test_a_second_shape_needs_no_more_memory_than_the_first(on_null_gpu, gpu_flags):
    """A micro-batch takes more than half of the card."""
    extra = "--amodel HTSAT-tiny --tmodel text-transformer --micro-batch-size 96"
    arguments = gpu_flags(f"{extra} --global-batch-size 191", "synthetic:train")
    run = on_null_gpu(arguments, NULL_GPU_MEMORY_GIB=10, LAST_STEP=3)
    assert "going on without" not in run.stderr
    assert run.steps[0][1]["graph_launches"] == 2 * 6


@pytest.mark.parametrize(("batch", "gib"), [(32, 6), (48, 10)])
def test_a_size_that_cannot_fit_is_named_and_skipped(on_null_gpu, gpu_flags, batch, gib):
    """With 48 captions, only the longest fail to fit, and those are too long to be recorded."""
    extra = "--tmodel text-transformer --text-width 768 --text-depth 12 --text-max-length 512"
    arguments = gpu_flags(f"{extra} --global-batch-size {batch}")
    run = on_null_gpu(arguments, NULL_GPU_MEMORY_GIB=gib, LAST_STEP=3)
    assert run.stderr.count("the longest captions that the settings allow would not fit") == 1
    assert "going on without" not in run.stderr and run.after_warm_up("graph_launches") == 4


def test_a_batch_that_fits_only_without_graphs_goes_without_them(on_null_gpu, tmp_path, roberta):
    """Its log-mels take more than is kept spare for evaluation."""
    arguments = ["--train-data=synthetic:train", f"--tmodel={roberta}", f"--output={tmp_path}/run"]
    arguments += ["--batch-size=256", "--epochs=1", "--workers=0"]
    run = on_null_gpu(arguments, NULL_GPU_MEMORY_GIB=20, LAST_STEP=3)
    assert "a CUDA graph of the audio tower (it would leave only" in run.stderr


def test_fsdp_on_a_shared_gpu_is_refused(null_server, gpu_flags):
    """gloo would read the GPU's memory from the host, and crash."""
    result = spawn(gpu_flags("--parallel fsdp"), 2, status=2, server=null_server)
    assert "error: --parallel fsdp needs NCCL" in result.stderr


def test_memory_that_cannot_be_pinned_is_copied_anyway(on_null_gpu, gpu_flags):
    run = on_null_gpu(gpu_flags(), NULL_GPU_HOST_REGISTER=0, LAST_STEP=3)
    assert "cannot be pinned" in run.stderr and run.after_warm_up("unpinned_bytes")


def test_a_torch_with_no_code_for_the_card_gets_a_message(on_null_gpu, gpu_flags):
    run = on_null_gpu(gpu_flags(), card="V100", status=2, NULL_GPU_OLDEST_CAPABILITY=7.5)
    assert "error: this build of PyTorch has no code for the Null V100 (sm_70)" in run.stderr

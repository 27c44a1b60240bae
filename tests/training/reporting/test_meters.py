import json
from dataclasses import replace

import pytest
import torch

from open_clap import create_model, model_config
from tests.support.models import tiny_encoder
from tests.support.runs import column, flags, prepare, records, train
from training.data.batch import Batch
from training.reporting.meters import ModelFlops, ThroughputMeter, rated_flops
from training.train import train_step


def test_flops_are_those_worked_out_by_hand():
    model = create_model(model_config(tmodel="text-transformer", text_width=64, text_depth=2))
    blocks = sum(
        depth * 2 * (4096 >> 2 * stage) * (12 * (96 << stage) ** 2 + 2 * 64 * (96 << stage))
        for stage, depth in enumerate((2, 2, 6, 2))
    )
    merging, text = 3 * 2 * 1024 * 384 * 192, 2 * 2 * (12 * 64**2 + 2 * 16 * 64)
    batch = Batch(audio=None, lengths=None, clips=(0, 1), caption_lengths=(1000, 3000))
    flops = ModelFlops(model)
    audio = flops.of_step(replace(batch, caption_lengths=()))
    # The rest is the front end and the projections.
    assert 1 < audio / (3 * 2 * (blocks + merging)) < 1.02
    assert 1 < (flops.of_step(batch) - audio) / (3 * 4000 * text) < 1.2
    model.audio_tower.requires_grad_(False)
    assert flops.of_step(replace(batch, caption_lengths=())) == audio / 3


@pytest.mark.parametrize(("waited", "workers", "warnings"), [(1, 1, 0), (8, 1, 1), (8, None, 0)])
def test_a_starved_run_is_told_the_remedy_once(
    table, waited, workers, warnings, caplog, monkeypatch
):
    state, batches, _ = prepare(flags(table, "unused"))
    pace, batch = ThroughputMeter(state.world, torch.float32, workers), next(batches)
    caplog.clear()
    laps = iter([(10, 99, 98), *[(10, 20, waited)] * 4])
    monkeypatch.setattr(pace.stopwatch, "lap", lambda: next(laps))
    *_, figures = [pace.report(12, state.task.flops(batch)) for _ in range(5)]
    assert figures["data_wait"] == pytest.approx(waited / 20)
    assert figures["tflops"] == pytest.approx(state.task.flops(batch) / 2e12)
    assert len(caplog.messages) == warnings
    assert all("40% of" in text and "--workers" in text for text in caplog.messages)


def test_a_run_logs_its_pace_and_can_trace_its_steps(table, tmp_path):
    train(table, tmp_path, "--profile")
    for record in records(tmp_path):
        assert record["data_wait"] == pytest.approx(record["data_time"] / record["batch_time"])
        assert record["mfu"] > 0 and "mfu_rated" not in record
    events = json.loads((tmp_path / "profile" / "rank0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adamw_" for event in events) == 3 * 2
    assert "aten::addmm" in (tmp_path / "profile" / "rank0.txt").read_text()


def test_cards_are_known_by_the_names_that_their_drivers_give():
    rates = {
        **{"NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA A100-SXM4-80GB": 312},
        **{"NVIDIA A10": 125, "NVIDIA L40S": 362, "Tesla V100-PCIE-32GB": 112, "Tesla T4": 65},
        **dict.fromkeys(["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA RTX A1000", "NVIDIA T400"], 0),
    }
    assert {card: (rated_flops(card, torch.half) or 0) / 1e12 for card in rates} == rates
    assert rated_flops("Tesla T4", torch.float32) is None


def test_threads_can_be_set(table, tmp_path):
    before = torch.get_num_threads()
    try:
        train(table, tmp_path, f"--threads {before + 1} --max-steps 1")
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)


def test_kernels_and_packing_leave_the_loss_curve_alone(table, tmp_path, published):
    published("roberta-base")
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    extra = f"--amodel HTSAT-nano --tmodel {tiny_encoder(tmp_path, 'roberta', **quiet)}"
    extra += " --max-steps 3"
    train(table, tmp_path / "fast", f"{extra} --kernels")
    state, batches, _ = prepare(flags(table, "unused", f"{extra} --no-kernels"))
    plain = [train_step(state, replace(b, caption_lengths=())).loss.item() for b in batches]
    assert column(tmp_path / "fast", "loss") == pytest.approx(plain, rel=1e-4)

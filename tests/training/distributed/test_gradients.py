"""Raw gradients, since Adam would hide a wrong scale."""

import pytest
import torch

from tests.support.ranks import spawn
from tests.support.runs import flags, prepare

# Has plain and masked batch norm, and no ReLU after them, which rounding could tip over.
FUSED = "--amodel HTSAT-nano --drop-path 0 --enable-fusion --fusion-type daf_1d"


def seen_by_ranks(arguments, processes, output):
    spawn([*arguments, f"--output={output}"], processes, "tests.support.first_gradient")
    return [torch.load(f"{output}.{rank}") for rank in range(processes)]


def one_big_batch(arguments):
    """The gradients and batch-norm statistics, by the loss written out and plain autograd."""
    state, batches, _ = prepare(arguments)
    model, batch = state.task.model, next(batches)
    audio = model.encode_audio(batch.audio, batch.lengths, batch.views, batch.stripes)
    logits = model.logit_scale_a.exp() * audio @ model.encode_text(batch.ids, batch.mask).T
    (-(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return gradients, state.buffers.snapshot()


@pytest.mark.parametrize(
    ("processes", "extra"),
    [
        (2, ""),
        (3, ""),
        (3, "--micro-batch-size 3"),
        (2, "--micro-batch-size 5 --grad-checkpointing"),
    ],
)
def test_every_rank_has_the_gradient_of_one_big_batch(table, tmp_path, parallel, processes, extra):
    arguments = f"--config=small --train-data={table} --precision=fp32 --device=cpu".split()
    arguments += ["--global-batch-size=24", "--workers=0"]
    expected, _ = one_big_batch(arguments)
    assert expected["logit_scale_a"].abs() > 1e-3
    arguments += [f"--parallel={parallel}", *extra.split()]
    for seen in seen_by_ranks(arguments, processes, tmp_path / "seen"):
        torch.testing.assert_close(seen["gradients"], expected, atol=1e-5, rtol=0)
        for name, gradient in seen["gradients"].items():
            assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


def test_shared_batch_norm_gives_one_processs_gradient_and_statistics(table, tmp_path, parallel):
    arguments = flags(table, "unused", f"{FUSED} --global-batch-size 9 --seed 5")
    batch = next(prepare(arguments)[1])
    long_clips = [sum(batch.has_views[rank * 3 : rank * 3 + 3]) for rank in range(3)]
    assert min(long_clips) == 0 and sum(long_clips) > 2, "a rank must have nothing to fuse"
    expected, statistics = one_big_batch(arguments)
    arguments += [f"--parallel={parallel}", "--use-bn-sync"]
    for seen in seen_by_ranks(arguments, 3, tmp_path / "seen"):
        torch.testing.assert_close(seen["gradients"], expected, atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(seen["statistics"], statistics, atol=1e-5, rtol=1e-4)


def test_without_sharing_each_rank_has_its_own_statistics(table, tmp_path):
    first, second = seen_by_ranks(flags(table, "unused", FUSED), 2, tmp_path / "seen")
    assert not torch.allclose(first["statistics"][0], second["statistics"][0], atol=1e-3)


def test_micro_batches_add_no_exchange_of_gradients(table, tmp_path):
    counts = [
        seen_by_ranks(flags(table, "unused", extra), 2, tmp_path / "seen")[0]["collectives"]
        for extra in ("", "--micro-batch-size 2")
    ]
    assert counts[0] == counts[1] > 0


def test_fsdp_shares_out_the_weights_and_the_optimizers_state(table, tmp_path):
    whole = sum(tensor.numel() for tensor in prepare(flags(table, "unused"))[0].tensors().values())
    for seen in seen_by_ranks(flags(table, "unused", "--parallel fsdp"), 3, tmp_path / "seen"):
        assert seen["numbers_held"] == pytest.approx(whole / 3, rel=0.1)

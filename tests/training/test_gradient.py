"""Micro-batches and recomputed activations, in one process."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from tests.support.runs import assert_identical, flags, prepare
from training.data.seeding import Use, torch_seed_for
from training.train import compute_gradient, train_step

PANN = "--amodel PANN-nano --global-batch-size 6"


def gradients_after(table, extra):
    state, batches, _ = prepare(flags(table, "unused", extra))
    compute_gradient(state, next(batches))
    return {name: p.grad for name, p in state.task.model.named_parameters()}, state


@pytest.mark.parametrize("size", [1, 5, 12])
def test_micro_batches_give_the_whole_batchs_gradient(table, size):
    expected, _ = gradients_after(table, "")
    gradients, _ = gradients_after(table, f"--micro-batch-size {size}")
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)


def test_with_dropout_the_replay_repeats_the_first_pass_and_the_gradient_is_exact(table):
    state, batches, _ = prepare(flags(table, "unused", f"{PANN} --micro-batch-size 2"))
    model, batch, passes = state.task.model, next(batches), []
    hook = model.register_forward_hook(
        lambda _, __, outputs: passes.append(outputs["audio_embeddings"])
    )
    compute_gradient(state, batch)
    hook.remove()
    assert [one.requires_grad for one in passes] == [False] * 3 + [True] * 3
    assert_identical(passes[:3], passes[3:])
    cached = {name: p.grad for name, p in model.named_parameters()}

    model.zero_grad()
    outputs = []
    for number, part in enumerate(batch.split(2)):
        torch.manual_seed(torch_seed_for(state.seed, Use.DROPOUT, 0, 0, number))
        outputs.append(model(*state.task.inputs(part)))
    assert not torch.allclose(model(*state.task.inputs(part))[0], outputs[-1][0]), "no dropout"
    audio, text, scale = map(torch.cat, zip(*outputs, strict=True))
    logits, pairs = scale[0] * audio @ text.T, torch.arange(6)
    ((F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2).backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(cached, expected, atol=1e-5, rtol=1e-4)


def test_dropout_differs_between_ranks_and_steps_and_repeats_for_each(table):
    state, batches, _ = prepare(flags(table, "unused", PANN))
    batch, embeddings = next(batches), []
    state.task.model.register_forward_hook(
        lambda _, __, outputs: embeddings.append(outputs["audio_embeddings"])
    )
    # A world of its own for the loss, so that only the seed hears of the rank.
    state.world = replace(state.world)
    for state.world.rank, state.step in [(0, 0), (1, 0), (0, 1), (0, 0)]:
        compute_gradient(state, batch)
    assert [torch.equal(one, embeddings[0]) for one in embeddings[1:]] == [False, False, True]


@pytest.mark.parametrize("extra", ["--micro-batch-size 2", "--grad-checkpointing"])
def test_batch_norm_is_updated_once_a_step(table, extra):
    whole, other = (gradients_after(table, f"{PANN} {one}")[1].task.model for one in ("", extra))
    counts = {int(n) for name, n in other.named_buffers() if name.endswith("num_batches_tracked")}
    assert counts == {1}
    means = (model.audio_tower.input.norm.running_mean for model in (whole, other))
    torch.testing.assert_close(*means)


def test_recomputing_keeps_fewer_activations_and_the_same_gradient(table):
    kept, gradients = [], []
    for extra in ("", "--grad-checkpointing"):
        kept.append(0)

        def keep(tensor):
            kept[-1] += tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            gradients.append(gradients_after(table, f"{PANN} {extra}")[0])
    assert kept[1] < kept[0] / 2
    assert_identical(*gradients)


def test_a_micro_batch_takes_its_own_long_clips_views(table):
    state, batches, _ = prepare(flags(table, "unused", "--amodel HTSAT-nano --enable-fusion"))
    model, batch = state.task.model.eval(), next(batches)
    parts = batch.split(5)
    assert [len(part.clips) for part in parts] == [4, 4, 4] and 1 < len(batch.views) < 12
    rows = [model.encode_clips(part.audio, part.lengths, part.views) for part in parts]
    whole = model.encode_clips(batch.audio, batch.lengths, batch.views)
    torch.testing.assert_close(torch.cat(rows), whole)


def test_float16_unscales_the_micro_batches_gradient(table):
    norms = []
    for extra in ("", "--precision amp --micro-batch-size 4"):
        state, batches, _ = prepare(flags(table, "unused", extra))
        state.precision.scaler._init_scale = 256.0
        norms.append(train_step(state, next(batches)).grad_norm)
    torch.testing.assert_close(*norms, rtol=0.03, atol=0)

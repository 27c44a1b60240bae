import torch

from tests.support.runs import flags, prepare


def test_bf16_on_a_cpu_gives_a_norms_parameters_their_gradients(table):
    state, _, _ = prepare(flags(table, "unused", "--amodel HTSAT-nano --precision bf16"))
    norm = state.task.model.audio_tower.layers[0].blocks[0].mlp_norm
    x = (torch.randn(2, 16384, 16) + torch.arange(16)).bfloat16().requires_grad_()
    incoming = (torch.randn(x.shape) + 0.3).bfloat16()
    found = torch.autograd.grad(norm(x), [x, *norm.parameters()], incoming)

    exact = [one.detach().double().requires_grad_() for one in (x, *norm.parameters())]
    result = torch.nn.functional.layer_norm(exact[0], (16,), *exact[1:])
    for one, other in zip(
        found, torch.autograd.grad(result, exact, incoming.double()), strict=True
    ):
        assert (one - other).norm() < 0.01 * other.norm()

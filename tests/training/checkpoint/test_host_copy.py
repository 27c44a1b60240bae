import torch

from tests.support.runs import assert_identical
from training.checkpoint import manager


def test_loads_are_full_and_carry_every_element_once():
    sources = [*torch.arange(23).split([1, 9, 0, 3, 10])]
    pairs = [(source, torch.zeros_like(source)) for source in sources]
    loads = [*manager.in_loads(pairs, 4)]
    for some, targets in loads:
        torch._foreach_copy_(targets, some)
    assert [sum(map(len, some)) for some, _ in loads] == [4, 4, 4, 4, 4, 3]
    assert torch.cat([target for _, target in pairs]).tolist() == [*range(23)]


def test_the_copy_has_the_values_and_its_own_memory(device, monkeypatch):
    monkeypatch.setattr(manager, "STAGING_BYTES", 64)
    tensors = {
        "a": torch.rand(7, 5).T,
        "b": torch.tensor(3),
        "c": torch.rand(0),
        "d": torch.rand(()),
    }
    moved = {name: one.to(device, copy=True) for name, one in tensors.items()}
    copies = manager.copy_to_host(moved)
    torch._foreach_zero_([*moved.values()])
    assert_identical(copies, tensors)

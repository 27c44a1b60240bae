"""Copy a run's state to host memory, for a checkpoint to be written from."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from training.distributed.sharded import own_shard

STAGING_BYTES = 128 << 20


@torch.no_grad()
def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to the host's memory.

    From a GPU they go together through one pinned buffer, so the host waits just a few times.
    """
    options = {"device": "cpu", "memory_format": torch.contiguous_format}
    copies = {name: torch.empty_like(one, **options) for name, one in tensors.items()}  # type: ignore[arg-type]
    by_type: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for name, tensor in tensors.items():
        source, target = own_shard(tensor), own_shard(copies[name])
        if source.is_cpu:
            target.copy_(source)
        else:
            by_type.setdefault(source.dtype, []).append((source.flatten(), target.view(-1)))
    for dtype, pairs in by_type.items():
        size = min(STAGING_BYTES // dtype.itemsize, sum(len(source) for source, _ in pairs))
        staging = torch.empty(size, dtype=dtype, pin_memory=True)
        for sources, targets in in_loads(pairs, size):
            sizes = [*map(len, sources)]
            staged = staging[: sum(sizes)].copy_(torch.cat(sources))
            torch._foreach_copy_(targets, staged.split(sizes))
    return copies


def in_loads(
    pairs: list[tuple[Tensor, Tensor]], size: int
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Cut pairs of flat tensors into lists of at most `size` elements in all, each but one full."""
    sources, targets, room = [], [], size
    for source, target in pairs:
        while len(source):
            sources.append(source[:room])
            targets.append(target[:room])
            source, target, room = source[room:], target[room:], room - len(sources[-1])
            if not room:
                yield sources, targets
                sources, targets, room = [], [], size
    if sources:
        yield sources, targets

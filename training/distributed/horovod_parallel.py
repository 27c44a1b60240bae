"""Average gradients through Horovod, a bucket at a time while the backward pass goes on.

`hvd.DistributedOptimizer` does this within each optimizer's step. Here it is done before them all,
so that unscaling, clipping and the choice to skip see the same whole gradient on every rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from open_clap.errors import InputError
from training.distributed.horovod_collectives import import_horovod
from training.distributed.parallel import Parallel
from training.distributed.world import World

BUCKET_BYTES = 25 << 20


class HorovodReplicated(Parallel):
    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model)
        self._hvd = import_horovod()
        world.copy_from_main(list(model.state_dict().values()))
        self._hooks: list[Any] = []
        self._handles: list[Any] = []
        self._holding = False
        self.drop_frozen()

    def drop_frozen(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._buckets: list[list[nn.Parameter]] = [[]]
        filled = 0
        for parameter in reversed([one for one in self.model.parameters() if one.requires_grad]):
            if filled >= BUCKET_BYTES:
                self._buckets.append([])
                filled = 0
            self._buckets[-1].append(parameter)
            filled += parameter.nbytes
            hook = partial(self._gradient_ready, len(self._buckets) - 1)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        self._ready = [0] * len(self._buckets)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def await_gradients(self) -> None:
        if len(self._handles) < len(self._buckets):
            lacking = (
                n for n, x in self.model.named_parameters() if x.requires_grad and x.grad is None
            )
            raise InputError(
                f"{next(lacking, 'a parameter')} got no gradient, which Horovod needs at every "
                "step: freeze it with requires_grad_(False), or give --parallel ddp"
            )
        for handle in self._handles:
            self._hvd.synchronize(handle)
        self._ready, self._handles = [0] * len(self._buckets), []

    def _gradient_ready(self, number: int, _: nn.Parameter) -> None:
        if self._holding:
            return
        self._ready[number] += 1
        if self._ready[number] == len(self._buckets[number]):
            gradients = [parameter.grad for parameter in self._buckets[number]]
            # Horovod remembers a name's shapes, which freezing changes.
            name = f"gradients.{number}.of.{len(self._hooks)}"
            # Horovod divides the sum by the number of ranks.
            handle = self._hvd.grouped_allreduce_async_(gradients, name=name)
            self._handles.append(handle)

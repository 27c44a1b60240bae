"""FSDP2: each rank keeps a share of the weights, gradients and optimizer state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from open_clap.errors import InputError
from training.distributed.parallel import Parallel
from training.distributed.world import World


class Sharded(Parallel):
    def __init__(
        self,
        model: Any,
        blocks: Iterable[nn.Module],
        plain: nn.Module,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        """Shard a model block by block.

        Args:
            blocks: the modules whose weights are gathered one at a time.
            plain: a copy of the model on the CPU, which gets its weights for evaluation.
            dtype: of the forward pass. GPUs gather a block's weights in bf16 if that is it.
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # To gather a sharded tensor, gloo would read the GPU's memory from the host, and crash.
        if world.device.type == "cuda" and torch.distributed.get_backend() == "gloo":
            raise InputError("--parallel fsdp needs NCCL, and so a GPU for each process: use ddp")
        super().__init__(model)
        self._plain, self._device = plain, world.device
        mesh = init_device_mesh(world.device.type, (world.size,))
        gathers_narrow = world.device.type == "cuda" and dtype == torch.bfloat16
        narrow = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in blocks:
            # Batch norm's weights must match its statistics, which are float32.
            has_statistics = any(isinstance(one, BatchNorm) for one in block.modules())
            policy = narrow if gathers_narrow and not has_statistics else MixedPrecisionPolicy()
            fully_shard(block, mesh=mesh, mp_policy=policy)
        self._root = fully_shard(model, mesh=mesh)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._root.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._root.set_requires_gradient_sync(True)

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """Yield an unsharded copy of the model.

        Ranks evaluate different numbers of batches, so they cannot gather layer by layer.
        """
        targets = self._plain.to(self._device).state_dict()
        for name, tensor in self.model.state_dict().items():
            targets[name].copy_(unsharded(tensor))
        try:
            yield self._plain
        finally:
            self._plain.cpu()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def unsharded(tensor: Any) -> Tensor:
    """The whole of a tensor that may be sharded. Called on every rank."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor, if `like` is sharded. Needs no word to the other ranks."""
    if not is_sharded(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        whole, like.device_mesh, like.placements, src_data_rank=None
    ).to_local()


def own_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor

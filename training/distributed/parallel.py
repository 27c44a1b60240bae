"""Data parallelism, by DDP or FSDP2: after a backward pass, each gradient is the ranks' mean."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel

from open_clap.errors import InputError
from training.distributed.world import World

# ---- Data parallelism: after a backward pass, each gradient is the mean of all ranks'.


class Parallel:
    """A model in one process. The subclasses spread it over several."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.gradient_buffers: dict[Tensor, Tensor] = {}
        """By parameter, memory that stays in place for its gradient, as CUDA graphs need it. They
        add what it lacks. A new dict means that the buffers have moved."""
        self.wants_only_grad = False
        """True within a step's forward pass, if nothing here waits on autograd's hooks. Graphs then
        set each `.grad` themselves, in a fraction of autograd's time."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Run the forward pass of training."""
        self.wants_only_grad = type(self) is Parallel
        try:
            return self.model(*inputs, **options)
        finally:
            self.wants_only_grad = False

    def no_sync(self) -> AbstractContextManager[Any]:
        """Keep the gradients of the passes in this block on this rank, for a later pass to send."""
        return nullcontext()

    def await_gradients(self) -> None:
        """Wait for the ranks' exchange of gradients. Call it after a step's last backward pass."""

    def drop_frozen(self) -> None:
        """Stop waiting for the gradients of parameters that were just frozen.

        Call it on every rank.
        """

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The model in a form that one rank can run, or save, on its own. Called on every rank."""
        yield self.model


class Replicated(Parallel):
    """DDP, with a fixed layout of its buckets.

    DDP lays them out anew after its first backward pass, which from three ranks up changes the
    rounding. A resumed run would then differ from an unbroken one, so that pass is a dummy.
    """

    def __init__(
        self, model: nn.Module, lends_buckets: bool = False, may_skip: bool = False
    ) -> None:
        """Wrap a model.

        Args:
            lends_buckets: makes them the `gradient_buffers`, which saves a copy of each.
            may_skip: whether a pass may leave out some layers, as a user's tower might.
        """
        super().__init__(model)
        self._lends_buckets, self._may_skip = lends_buckets, may_skip
        self._wrap()

    def drop_frozen(self) -> None:
        self._ddp._remove_autograd_hooks()
        self._wrap()

    def _wrap(self) -> None:
        model = self.model
        # Training never reads batch norm's running statistics, so they are shared only when needed.
        # The option's name depends on the version of torch.
        renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        options["find_unused_parameters"] = self._may_skip
        self._ddp = DistributedDataParallel(_Caller(model), gradient_as_bucket_view=True, **options)
        self._ddp.logger = _Untimed(self._ddp.logger)  # type: ignore[assignment]
        self._ddp(self._sum_of_weights).backward()
        if self._lends_buckets:
            # Without a hook, DDP divides the gradients one by one.
            self._ddp.register_comm_hook(None, allreduce_hook)
            # After this pass, they lie in the buckets' final layout.
            self._ddp(self._sum_of_weights).backward()
            weights = model.parameters()
            self.gradient_buffers = {w: w.grad.detach() for w in weights if w.grad is not None}
        model.zero_grad()

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._ddp(self.model, *inputs, **options)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()

    def _sum_of_weights(self) -> Tensor:
        """Add up the weights, for a dummy pass.

        Its gradients arrive from the last parameter to the first, much as the real ones do.
        """
        first, *rest = (weight.sum() for weight in self.model.parameters() if weight.requires_grad)
        return sum(rest, first)


class _Untimed:
    """DDP's logger, less its timing of the first ten steps and every hundredth: that waits for
    the GPU, for figures that nothing reads."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def set_runtime_stats_and_log(self) -> None:
        pass


class _Caller(nn.Module):
    """Lets DDP watch a model's parameters through any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        return function(*inputs, **options)


# ---- FSDP2: each rank keeps a share of the weights, gradients and optimizer state.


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

"""CUDA graphs: record a tower's forward and backward pass, and replay each with one launch.

The backward pass writes its gradients where the exchange between ranks wants them. The loss and
the optimizers stay outside, and so does that exchange, which sends the text tower's gradients while
the audio tower's are computed.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from open_clap.commands.start import without_collecting
from open_clap.errors import InputError
from open_clap.towers.base import Tower, TowerOutput
from training.distributed.parallel import Parallel
from training.optim.batch_norm import RunningStatistics
from training.speed.fallback import Fallback
from training.speed.stand_in import StandIn

# For evaluation, and for the batches that wait on the device.
SPARE_BYTES = 2 << 30
# A callback that keeps changing a tower, as by a schedule for dropout, would have it recorded anew
# at every step.
MAX_CHANGES = 4
# Of a replay against a plain pass, which differ only in the order of their atomic additions.
TOLERANCE = 0.05
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

Pass = Callable[[], Sequence[Tensor]]


class Recorder:
    """Records one tower's CUDA graphs. They never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Open a new memory pool, and collect the earlier graphs, which must have been dropped."""
        gc.collect()
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Pass) -> Sequence[Tensor]:
        """Do the work once: compiling, and libraries' first calls, cannot be recorded."""
        with self._on_own_stream():
            return work()

    def record(self, work: Pass) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Return a function that does the work again, and the tensors that it overwrites."""
        graph = torch.cuda.CUDAGraph()
        # The collector might destroy an old graph, which CUDA forbids during a capture.
        with self._on_own_stream(), without_collecting():
            torch.cuda.empty_cache()
            # NCCL's watchdog goes on asking about its events meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = work()
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()
        return graph.replay, results

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """End a capture that has failed. If CUDA has voided it, torch skips its own clearing up."""
        try:
            with warnings.catch_warnings(action="ignore"):
                graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            # Only a capture that succeeds takes the random generator out of its capture mode.
            self._pool = torch.cuda.graph_pool_handle()
            self.record(lambda: [torch.ones(1, device="cuda")])

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()


class Headroom:
    """The memory that graphs must leave free, since nothing else can use theirs between steps."""

    def __init__(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    @cached_property
    def bytes(self) -> int:
        """The bytes to leave free.

        First read before any recording, after the first log-mels are made.
        """
        return SPARE_BYTES + torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


class GraphedForward(StandIn):
    """Stands in for a tower's `forward` in training, and records each shape when it first comes."""

    def __init__(
        self, tower: Tower, side: str, parallel: Parallel, fallback: Fallback, headroom: Headroom
    ) -> None:
        super().__init__(tower)
        self._tower, self._side, self._parallel = tower, side, parallel
        self._fallback, self._headroom = fallback, headroom
        self._modules, self._weights = list(tower.modules()), dict(tower.named_parameters())
        self._graphs: dict[object, _Graphs] = {}
        self._recorder, self._changes = Recorder(), 0
        self._latest: list[object] = [None]
        """Names the forward pass whose activations the graphs' memory holds."""
        self._state: object = None
        self._buffers: dict[Tensor, Tensor] | None = None

    def __call__(self, *inputs: Any) -> TowerOutput:
        if self._fallback.failed or not self._tower.training:
            return self.replaced(*inputs)
        leaves, structure = tree_flatten(inputs)
        shapes = tuple(None if leaf is None else leaf.shape for leaf in leaves)
        try:
            self._forget_if_changed()
            if shapes not in self._graphs:
                self._graphs[shapes] = self._record(leaves, structure)
        except InputError:
            raise
        except Exception as error:
            self._fallback.give_up(f"a CUDA graph of the {self._side} tower", error)
        if self._fallback.failed:
            self._forget()
            return self.replaced(*inputs)
        graphs = self._graphs[shapes]
        graphs.fill(leaves)
        return TowerOutput(*_Replay.apply(graphs, self._latest, *graphs.weights))

    def _forget_if_changed(self) -> None:
        """Drop the graphs if freezing or a callback has changed the tower since their recording."""
        modules = [vars(module) for module in self._modules[1:]]
        if any(one[name] for one in modules for name in HOOKS):
            raise RuntimeError("a replay would not call the hooks on its layers")
        state = (
            [(one["training"], one.get("p")) for one in modules],
            [(weight.requires_grad, weight.data_ptr()) for weight in self._weights.values()],
        )
        buffers = self._parallel.gradient_buffers
        if self._graphs and (state != self._state or buffers is not self._buffers):
            self._forget()
            self._changes += 1
            if self._changes > MAX_CHANGES:
                raise RuntimeError("its settings keep changing")
        self._state, self._buffers = state, buffers

    def _forget(self) -> None:
        self._graphs = {}
        self._recorder.start_afresh()

    def _record(self, leaves: list[Any], structure: Any) -> "_Graphs":
        """Record a shape, and leave batch norm's statistics and the random state as they were."""
        trained = {name: one for name, one in self._weights.items() if one.requires_grad}
        # Other names for the same memory: autograd ties the weights themselves to the main stream.
        aliases: dict[str, Tensor] = {
            f"tower.{name}": nn.Parameter(weight.detach()) for name, weight in trained.items()
        }
        device, statistics = leaves[0].device, RunningStatistics(self._tower)
        casting = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        plain = _Plain(self._tower, self.replaced)

        def run(own: list[Any]) -> TowerOutput:
            # A cached cast of a weight would be replayed long after the weight has changed.
            with torch.autocast(device.type, *casting, cache_enabled=False):
                return torch.func.functional_call(plain, aliases, tree_unflatten(own, structure))

        buffers = self._parallel.gradient_buffers
        buffers |= {one: torch.empty_like(one) for one in trained.values() if one not in buffers}
        recorder, spare = self._recorder, self._headroom.bytes
        graphs = _Graphs(leaves, [*trained.values()], [buffers[one] for one in trained.values()])
        before = statistics.snapshot()
        try:
            with (
                torch.random.fork_rng([device] * (device.type == "cuda")),
                torch.autocast(device.type, enabled=False),
                torch.enable_grad(),
            ):
                graphs.record(run, [*aliases.values()], recorder, check=not self._graphs)
        finally:
            statistics.restore(before)
        if not self._fallback.required and (free := recorder.free_bytes()) < spare:
            raise RuntimeError(f"it would leave only {free / 2**30:.1f} GiB of the GPU free")
        return graphs


class _Plain(nn.Module):
    """A tower's weights, and its `forward` as it was before anything stood in for it."""

    def __init__(self, tower: Tower, forward: Callable[..., TowerOutput]) -> None:
        super().__init__()
        self.tower = tower
        vars(self)["forward"] = forward


class _Graphs:
    """Both passes at one shape, and the tensors that they read and write."""

    def __init__(self, leaves: list[Any], weights: list[Any], gradients: list[Tensor]) -> None:
        self._inputs = [None if leaf is None else leaf.clone() for leaf in leaves]
        self.weights, self.gradients = weights, gradients
        self.incoming: dict[int, Tensor] = {}
        """The gradient of each output that has one, by its place in `TowerOutput`."""

    def record(
        self,
        run: Callable[[list[Any]], TowerOutput],
        aliases: list[Tensor],
        recorder: Recorder,
        check: bool,
    ) -> None:
        """Record both passes.

        With `check`, raise unless a replay then gives what a plain pass does.
        """
        latest: dict[int, Tensor] = {}

        def forward() -> Sequence[Tensor]:
            output = run(self._inputs)
            latest.update({place: one for place, one in enumerate(output) if one.requires_grad})
            return [one.detach() for one in output]

        def backward() -> Sequence[Tensor]:
            if latest:
                if not self.incoming:
                    self.incoming = {at: torch.randn_like(one) / 1000 for at, one in latest.items()}
                found = torch.autograd.grad([*latest.values()], aliases, [*self.incoming.values()])
                torch._foreach_copy_(self.gradients, found)
                latest.clear()
            return []

        torch.manual_seed(0)
        expected = self._summary(recorder.warm_up(lambda: [*forward(), *backward()]), check)
        self.forward, self.outputs = recorder.record(forward)
        self.backward = recorder.record(backward)[0] if latest else lambda: None
        if check:
            torch.manual_seed(0)
            self.forward()
            self.backward()
            for one, other in zip(self._summary(self.outputs, check), expected, strict=True):
                if not bool(
                    ((one - other).norm() <= TOLERANCE * other.norm()) | other.isnan().any()
                ):
                    raise RuntimeError("its replay differs from a plain pass")

    def fill(self, leaves: list[Any]) -> None:
        for own, leaf in zip(self._inputs, leaves, strict=True):
            if own is not None:
                own.copy_(leaf)

    def _summary(self, outputs: Sequence[Tensor], wanted: bool) -> list[Tensor]:
        """The pooled vectors, and the norm of each gradient."""
        if not wanted:
            return []
        norms = [torch.stack(torch._foreach_norm(self.gradients))] if self.gradients else []
        return [TowerOutput(*outputs).pooled.float().clone(), *norms]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphs: _Graphs, latest: list[object], *_: Tensor) -> tuple[Any, ...]:
        """Replay, and hand out copies, since the next replay overwrites the graphs' own tensors."""
        context.graphs, context.latest = graphs, latest
        context.token = latest[0] = object()
        graphs.forward()
        return tuple(one.clone() for one in graphs.outputs)

    @staticmethod
    def backward(context: Any, *of_outputs: Tensor) -> tuple[Any, ...]:
        """Replay, and hand out the very buffers, which autograd takes as `.grad` with no copy."""
        graphs = context.graphs
        if context.token is not context.latest[0]:
            raise RuntimeError(
                "a tower's CUDA graph keeps only its latest forward pass for the backward pass: "
                "to run it twice before that, give --no-cuda-graphs"
            )
        for place, incoming in graphs.incoming.items():
            incoming.copy_(of_outputs[place])
        # What earlier micro-batches left lies in the buffers, which the replay overwrites.
        pairs = zip(graphs.weights, graphs.gradients, strict=True)
        held = {weight: buffer for weight, buffer in pairs if weight.grad is not None}
        earlier = torch._foreach_mul([weight.grad for weight in held], 1) if held else []
        graphs.backward()
        if held:
            torch._foreach_add_([*held.values()], [*earlier])
        for weight in held:
            weight.grad = None
        return None, None, *(buffer.detach() for buffer in graphs.gradients)

"""CUDA graphs: record a tower's forward and backward pass, and replay each with one launch.

The loss and the optimizers stay outside, and so does DDP, which sends the text tower's gradients
while the audio tower's are computed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

from open_clap.model import CLAP
from open_clap.towers.base import AudioTower, Tower, TowerOutput
from training.optim.running_statistics import RunningStatistics

# Each holds a set of the tower's gradients. Rarer shapes run as usual.
MAX_SHAPES = 6
WARM_UP_PASSES = 2
TOKENS_STEP = 16

Pass = Callable[[], Sequence[Tensor]]


def graph_towers(model: nn.Module) -> None:
    """An audio tower that takes any length has too many shapes, and is left out."""
    for clap in (module for module in model.modules() if isinstance(module, CLAP)):
        for tower in (clap.audio_tower, clap.text_tower):
            if tower is clap.text_tower or tower.fixed_length:
                vars(tower)["forward"] = _Graphed(tower, clap)


class Recorder:
    """One tower's graphs never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, work: Pass) -> None:
        """Compiling, and libraries' first calls, cannot be recorded."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.synchronize()

    def record(self, work: Pass) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Return a function that does the work again, and the tensors that it overwrites."""
        graph = torch.cuda.CUDAGraph()
        # The loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = work()
        return graph.replay, results


class _Graphed:
    """Stands in for a tower's `forward`."""

    def __init__(self, tower: Tower, model: CLAP) -> None:
        self._tower, self._forward, self._model = tower, tower.forward, model
        self._recorder, self._recording = Recorder(), False
        self._graphs: dict[Any, _Graphs] = {}

    def __call__(self, *inputs: Any) -> TowerOutput:
        weights = {name: one for name, one in self._tower.named_parameters() if one.requires_grad}
        if self._recording or not (self._tower.training and weights):
            return self._forward(*inputs)
        leaves, structure = tree_flatten(self._in_few_shapes(*inputs))
        shapes = (*(None if leaf is None else leaf.shape for leaf in leaves), len(weights))
        if shapes not in self._graphs and len(self._graphs) < MAX_SHAPES:
            self._graphs[shapes] = self._record(leaves, structure, weights)
        if not (graphs := self._graphs.get(shapes)):
            return self._forward(*inputs)
        graphs.fill(leaves)
        return TowerOutput(*_Replay.apply(graphs, *weights.values()))

    def _in_few_shapes(self, *inputs: Any) -> tuple[Any, ...]:
        """Pad captions to the width of their layout, or else to a round length."""
        if isinstance(self._tower, AudioTower):
            return inputs
        ids, mask, *layout = inputs
        tokens, most = ids.shape[1], self._model.config.text_max_length
        width = layout[0].shape[1] if layout else min(tokens + -tokens % TOKENS_STEP, most)
        ids = F.pad(ids, (0, width - tokens), value=self._model.tokenizer.pad_id)
        return ids, F.pad(mask, (0, width - tokens)), *layout

    def _record(self, leaves: list[Any], structure: Any, weights: dict[str, Any]) -> "_Graphs":
        """Leaves batch norm's statistics and the random state as they were."""
        # Other names for the same memory: autograd ties the weights themselves to the main stream.
        aliases: dict[str, Tensor] = {
            name: nn.Parameter(weight.detach()) for name, weight in weights.items()
        }
        device, statistics = leaves[0].device, RunningStatistics(self._tower)
        dtype, casting = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

        def run(own: list[Any]) -> TowerOutput:
            self._recording = True
            # A cached cast of a weight would be replayed long after the weight has changed.
            with torch.autocast(device.type, dtype, casting, cache_enabled=False):
                inputs = tree_unflatten(own, structure)
                output = torch.func.functional_call(self._tower, aliases, inputs)
            self._recording = False
            return output

        before = statistics.snapshot()
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autocast(device.type, enabled=False),
            torch.enable_grad(),
        ):
            graphs = _Graphs(run, leaves, list(aliases.values()), self._recorder)
        statistics.restore(before)
        return graphs


class _Graphs:
    """Both passes at one shape, and the tensors that they read and write."""

    def __init__(
        self,
        run: Callable[[list[Any]], TowerOutput],
        leaves: list[Any],
        weights: Sequence[Tensor],
        recorder: Recorder,
    ) -> None:
        self._inputs = [None if leaf is None else leaf.clone() for leaf in leaves]
        self.incoming: list[Tensor] = []
        """The gradients of the tokens and of the pooled vector."""
        latest: list[Tensor] = []

        def forward() -> Sequence[Tensor]:
            output = run(self._inputs)
            latest[:] = output.tokens, output.pooled
            return [one.detach() for one in output]

        def backward() -> Sequence[Tensor]:
            self.incoming = self.incoming or [torch.zeros_like(one) for one in latest]
            return torch.autograd.grad(latest, weights, self.incoming)

        for _ in range(WARM_UP_PASSES):
            recorder.warm_up(lambda: [*forward(), *backward()])
        self.forward, self.outputs = recorder.record(forward)
        self.backward, self.gradients = recorder.record(backward)

    def fill(self, leaves: list[Any]) -> None:
        for own, leaf in zip(self._inputs, leaves, strict=True):
            if own is not None:
                own.copy_(leaf)


class _Replay(torch.autograd.Function):
    """Hands out copies, since the next replay overwrites the graphs' own tensors."""

    @staticmethod
    def forward(context: Any, graphs: _Graphs, *weights: Tensor) -> tuple[Tensor, ...]:
        context.graphs = graphs
        graphs.forward()
        return tuple(one.clone() for one in graphs.outputs)

    @staticmethod
    def backward(context: Any, of_tokens: Tensor, _: Tensor, of_pooled: Tensor) -> tuple[Any, ...]:
        graphs = context.graphs
        torch._foreach_copy_(graphs.incoming, [of_tokens, of_pooled])
        graphs.backward()
        return None, *torch._foreach_mul(graphs.gradients, 1)

"""A tower's forward and backward pass at one shape, as two CUDA graphs that autograd can call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from open_clap.towers.base import Tower, TowerOutput
from training.speed.recorder import Recorder
from training.speed.shapes import Forward, Inputs, PaddedForward

# Of a replay against a plain pass, which differ only in the order of their atomic additions. Some
# gradients are nothing but rounding, so each may also be off by a little of the largest.
TOLERANCE, OF_THE_LARGEST = 0.05, 0.01


class Passes:
    """Runs a tower's two passes in the way that its graphs capture, under the present autocast."""

    def __init__(self, padded: PaddedForward, buffers: dict[Tensor, Tensor]) -> None:
        """Add to `buffers` the memory for each gradient that it lacks."""
        tower = padded.tower
        trained = {name: one for name, one in tower.named_parameters() if one.requires_grad}
        buffers |= _gradients_in_one_block([one for one in trained.values() if one not in buffers])
        self.weights: list[Any] = [*trained.values()]
        self.gradients = [buffers[weight] for weight in self.weights]
        # Other names for the same memory: autograd ties the weights themselves to the main stream.
        self._aliases: dict[str, Tensor] = {
            f"tower.{name}": nn.Parameter(weight.detach()) for name, weight in trained.items()
        }
        self._plain, self._device = _Plain(tower, padded.replaced), padded.device.type
        self._dtype = torch.get_autocast_dtype(self._device)
        self._casts = torch.is_autocast_enabled(self._device)

    def forward(self, inputs: Inputs) -> TowerOutput:
        # A cached cast of a weight would be replayed long after the weight has changed.
        casting = torch.autocast(self._device, self._dtype, self._casts, cache_enabled=False)
        with torch.enable_grad(), casting:
            return torch.func.functional_call(self._plain, self._aliases, inputs)

    def backward(self, outputs: Sequence[Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Write the weights' gradients into the buffers, given those of some outputs by place."""
        if incoming:
            roots, aliases = [outputs[place] for place in incoming], [*self._aliases.values()]
            with torch.autocast(self._device, enabled=False):
                found = torch.autograd.grad(roots, aliases, [*incoming.values()])
            torch._foreach_copy_(self.gradients, found)

    def trial(self, inputs: Inputs) -> list[Tensor]:
        """Run both passes with a fixed seed, and return the `summary` that a replay must match."""
        torch.manual_seed(0)
        outputs = self.forward(inputs)
        trained = {place: one for place, one in enumerate(outputs) if one.requires_grad}
        self.backward(outputs, _noise_like(trained))
        return self.summary(outputs)

    def summary(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Reduce a pass to matrices whose rows are compared: outputs, and gradients' norms."""
        tokens, _, pooled = (one.detach().float() for one in outputs)
        norms = [torch.stack(torch._foreach_norm(self.gradients))[:, None]] if self.weights else []
        return [tokens.norm(dim=2).view(1, -1), pooled.reshape(1, -1).clone(), *norms]


class Graphs:
    """Both passes at one shape, and the tensors that they read and write."""

    def __init__(self, passes: Passes, recorder: Recorder, example: Inputs) -> None:
        """Record them. They must have been warmed up."""
        self.passes, self.recorder = passes, recorder
        # Zeros, so that `check` notices a graph which misses the values that it is given later.
        self.inputs = tree_map_only(Tensor, torch.zeros_like, example)
        self._leaves, latest = tree_leaves(self.inputs), list[Tensor]()

        def forward() -> Sequence[Tensor]:
            latest[:] = passes.forward(self.inputs)
            return [one.detach() for one in latest]

        def backward() -> Sequence[Tensor]:
            passes.backward(latest, self._incoming)
            latest.clear()
            return []

        self._forward, self.outputs = recorder.record(forward)
        self._incoming = {
            place: torch.zeros_like(one) for place, one in enumerate(latest) if one.requires_grad
        }
        self._backward = recorder.record(backward)[0] if self._incoming else latest.clear

    def start_forward(self, inputs: Inputs) -> None:
        for own, leaf in zip(self._leaves, tree_leaves(inputs), strict=True):
            if own is not None:
                own.copy_(leaf)
        self._forward()

    def start_backward(self, of_outputs: Mapping[int, Tensor | None]) -> None:
        for place, own in self._incoming.items():
            own.zero_() if (given := of_outputs[place]) is None else own.copy_(given)
        self._backward()

    @torch.no_grad()
    def check(self, example: Inputs, expected: Sequence[Tensor]) -> None:
        """Raise unless a replay gives what `Passes.trial` gave for this example."""
        # Otherwise a graph that did nothing would pass, by what the trial left there.
        for gradient in self.passes.gradients:
            gradient.fill_(torch.nan)
        torch.manual_seed(0)
        self.start_forward(example)
        self.recorder.join()
        outputs = [one.clone() for one in self.outputs]
        self.start_backward(_noise_like(self._incoming))
        self.recorder.join()
        for found, rows in zip(self.passes.summary(outputs), expected, strict=True):
            sizes = rows.norm(dim=1)
            slack = TOLERANCE * (sizes + OF_THE_LARGEST * sizes.nan_to_num(0, 0).max())
            # A plain pass can overflow too, in float16.
            if not bool((((found - rows).norm(dim=1) <= slack) | ~sizes.isfinite()).all()):
                raise RuntimeError("its replay differs from a plain pass")


class Replay:
    """One forward pass of some graphs, and the backward pass that may follow it.

    Autograd sees two nodes, one that starts a graph and one that waits for it. Going backward they
    swap roles, so whatever ran between them going forward runs beside the backward graph too.
    """

    def __init__(self, graphs: Graphs, sets_grad: bool) -> None:
        """With `sets_grad`, the weights' gradients bypass autograd."""
        self._sets_grad = sets_grad
        self.graphs: Graphs | None = graphs
        """None once the activations in their memory are no longer this pass's."""
        self._held: dict[Any, Tensor] = {}
        """By weight, the buffers that held the gradients of earlier micro-batches."""
        self._earlier: Sequence[Tensor] = ()

    def start(self, inputs: Inputs) -> Callable[[], TowerOutput]:
        """Start the forward pass, and return a function that waits for its output."""
        graphs = self.current()
        graphs.start_forward(inputs)
        # One weight is enough to have autograd come back.
        weights = graphs.passes.weights
        link = _Started.apply(self, *(weights[:1] if self._sets_grad else weights))
        return lambda: TowerOutput(*_Finished.apply(self, link))

    def start_backward(self, of_outputs: Sequence[Tensor | None]) -> None:
        graphs = self.current()
        # The replay overwrites what earlier micro-batches left.
        pairs = zip(graphs.passes.weights, graphs.passes.gradients, strict=True)
        self._held = {weight: buffer for weight, buffer in pairs if weight.grad is not None}
        if self._held:
            self._earlier = torch._foreach_mul([weight.grad for weight in self._held], 1)
        graphs.start_backward(dict(enumerate(of_outputs)))

    def finish_backward(self) -> Sequence[Tensor | None]:
        """Wait, and hand out the very buffers, which become `.grad` with no copy."""
        graphs = self.current()
        graphs.recorder.join()
        if self._held:
            torch._foreach_add_([*self._held.values()], [*self._earlier])
        self.graphs, self._earlier = None, ()
        if self._sets_grad:
            for weight, buffer in zip(graphs.passes.weights, graphs.passes.gradients, strict=True):
                weight.grad = buffer
            return [None]
        for weight in self._held:
            weight.grad = None
        return [buffer.detach() for buffer in graphs.passes.gradients]

    def current(self) -> Graphs:
        if self.graphs is None:
            raise RuntimeError(
                "a tower's CUDA graph keeps only its latest forward pass, for one backward pass: "
                "to run either twice, give --no-cuda-graphs"
            )
        return self.graphs


class _Started(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replay: Replay, *_: Tensor) -> Tensor:
        """Return an empty tensor, which links the two nodes."""
        context.replay = replay
        return replay.current().outputs[0].new_empty(0)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Any, ...]:
        return None, *context.replay.finish_backward()


class _Finished(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replay: Replay, _: Tensor) -> tuple[Tensor, ...]:
        """Wait, and hand out copies, since the next replay overwrites the graphs' own tensors."""
        context.replay, graphs = replay, replay.current()
        context.set_materialize_grads(False)
        graphs.recorder.join()
        return tuple(one.clone() for one in graphs.outputs)

    @staticmethod
    def backward(context: Any, *of_outputs: Tensor | None) -> tuple[None, Tensor]:
        context.replay.start_backward(of_outputs)
        return None, context.replay.current().outputs[0].new_empty(0)


class _Plain(nn.Module):
    """A tower's weights, and its `forward` as it was before anything stood in for it."""

    def __init__(self, tower: Tower, forward: Forward) -> None:
        super().__init__()
        self.tower = tower
        vars(self)["forward"] = forward


def _gradients_in_one_block(weights: list[Any]) -> dict[Tensor, Tensor]:
    """Allocate memory for each weight's gradient, end to end as far as they are alike."""
    # Fused optimizers are fastest on tensors that start at a multiple of four elements.
    alike = [
        w for w in weights if w.dtype == torch.float32 and w.is_contiguous() and w.numel() % 4 == 0
    ]
    sizes = [weight.numel() for weight in alike]
    parts = alike[0].new_empty(sum(sizes)).split(sizes) if alike else []
    views = {weight: part.view(weight.shape) for weight, part in zip(alike, parts, strict=True)}
    return views | {weight: torch.empty_like(weight) for weight in weights if weight not in views}


def _noise_like(outputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Make up gradients for some outputs, the same each time, and small enough for float16."""
    torch.manual_seed(1)
    return {
        place: torch.randn(one.shape, dtype=one.dtype, device=one.device) / 1000
        for place, one in outputs.items()
    }

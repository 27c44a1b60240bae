"""CUDA graphs: record a tower's forward and backward pass, and replay each with one launch.

The two towers replay side by side, each on its own stream. The backward pass writes its gradients
where the exchange between ranks wants them. The loss and the optimizers stay outside, and so does
that exchange, which sends the text tower's gradients while the audio tower's are computed.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from math import inf
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from open_clap.errors import InputError
from open_clap.towers.base import Tower, TowerOutput
from training.distributed.parallel import Parallel
from training.speed.recorder import Headroom, Recorder
from training.speed.replay import Graphs, Passes, Replay
from training.speed.shapes import Inputs, PaddedForward, signature
from training.speed.stand_in import Fallback, StandIn

# ---- Notice a change to a tower that its CUDA graphs would not follow.

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


class TowerSnapshot:
    """All that a graph has taken for fixed, and would not follow if it changed.

    That is every attribute of the tower's modules, also within their lists and dicts: the modes,
    numbers such as dropout's `p`, the hooks, and which tensors are where and trained.
    """

    def __init__(self, tower: nn.Module) -> None:
        self._sized: list[Any] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        for own in map(vars, tower.modules()):
            self._watch(own, [name for name in own if name not in BOOKKEEPING])
            for members in filter(None, (own["_parameters"], own["_buffers"], own["_modules"])):
                self._watch(members, [*members])
        self._tower, self._hooks_made = tower, RemovableHandle.next_id
        self.has_weight_hooks = _has_weight_hooks(tower)
        """As of the latest `has_changed`. Autograd calls those outside the graphs."""
        self._sizes, self._values = [*map(len, self._sized)], self._look_up()
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._places = self._locate()

    def has_changed(self) -> bool:
        """Look for a change. This runs at every step, so its loops are all in C."""
        if self._hooks_made != RemovableHandle.next_id:
            self._hooks_made = RemovableHandle.next_id
            self.has_weight_hooks = _has_weight_hooks(self._tower)
            if has_inner_hooks(self._tower):
                return True
        try:
            now = self._look_up()
        except LookupError:
            return True
        if [*map(len, self._sized)] != self._sizes or self._locate() != self._places:
            return True
        # A callback may set a number to what it was.
        return not (all(map(is_, now, self._values)) or all(map(_is_same, now, self._values)))

    def _watch(self, container: Any, keys: list[Any]) -> None:
        self._sized.append(container)
        self._owners += [container] * len(keys)
        self._keys += keys
        for key in keys:
            if isinstance(value := container[key], dict | list):
                self._watch(value, [*(value if isinstance(value, dict) else range(len(value)))])

    def _look_up(self) -> list[Any]:
        return [*map(getitem, self._owners, self._keys)]

    def _locate(self) -> list[Any]:
        trained = map(attrgetter("requires_grad"), self._tensors)
        return [*map(Tensor.data_ptr, self._tensors), *trained]


def has_inner_hooks(tower: nn.Module) -> bool:
    """Tell whether a layer has a hook. Those on the tower itself are called outside the graphs."""
    return any(vars(layer)[name] for layer in [*tower.modules()][1:] for name in HOOKS)


def _has_weight_hooks(tower: nn.Module) -> bool:
    return any(w._backward_hooks or w._post_accumulate_grad_hooks for w in tower.parameters())


def _is_same(one: Any, other: Any) -> bool:
    numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return one is other or (numbers and one == other)


# ---- CUDA graphs: record a tower's forward and backward pass, and replay each with one launch.

# A callback that keeps changing a tower, as by a schedule for dropout, would have it recorded anew
# at every step. So would batches of ever new sizes.
MAX_CHANGES, MAX_CASES = 4, 8
# Graphs hold more memory than a plain pass's peak, in blocks that they cannot give back.
OF_A_PLAIN_PASS = 1.25


class GraphedForward(StandIn):
    """Stands in for a tower's `forward` and `start_forward` in training, and replays graphs.

    All of a tower's graphs are made together: first each shape is run plainly, while no graph holds
    any memory, and then each is recorded and checked. A new shape or a change begins that again.
    """

    def __init__(
        self, padded: PaddedForward, parallel: Parallel, fallback: Fallback, headroom: Headroom
    ) -> None:
        super().__init__(padded.tower)
        _GraphedStart(padded.tower, self)
        self._tower, self._padded, self._parallel = padded.tower, padded, parallel
        self._fallback, self._headroom = fallback, headroom
        self._graphs: dict[Hashable, Graphs | None] = {}
        """By the inputs' signature. None is for a shape that did not fit."""
        self._cases: set[Hashable] = set()
        self._latest: Replay | None = None
        self._recorded: TowerSnapshot | None = None
        self._buffers, self._changes = parallel.gradient_buffers, 0
        self._plain_bytes = 0.0
        """What the largest batch that has no graph will need, until room is found for it."""

    def __call__(self, *inputs: Any) -> TowerOutput:
        return self.start(*inputs)()

    def start(self, *inputs: Any) -> Callable[[], TowerOutput]:
        """Start the forward pass, and return a function that waits for its output."""
        forward = self.replaced
        if self._tower.training and not self._fallback.failed:
            padded = self._padded.shapes.pad(inputs)
            if graphs := self._find_or_give_up(inputs, padded):
                self._supersede()
                is_watched = self._recorded is None or self._recorded.has_weight_hooks
                self._latest = Replay(graphs, self._parallel.wants_only_grad and not is_watched)
                return self._latest.start(padded or inputs)
            if not self._fallback.failed:
                forward, inputs = self._padded.replaced, padded or inputs
        output = forward(*inputs)
        return lambda: output

    @cached_property
    def _recorder(self) -> Recorder:
        # The text tower's kernels are many and small, and its gradients are exchanged first.
        return Recorder(is_urgent=self._padded.side == "text")

    def _find_or_give_up(self, inputs: Inputs, padded: Inputs | None) -> Graphs | None:
        try:
            return self._find(inputs, padded)
        except InputError:
            raise
        except Exception as error:
            self._fallback.give_up(f"a CUDA graph of the {self._padded.side} tower", error)
        if "_recorder" in vars(self):
            self._release()
        return None

    def _find(self, inputs: Inputs, padded: Inputs | None) -> Graphs | None:
        """Return the graphs for these inputs, recorded now if need be, or None to run plainly."""
        shapes, key = self._padded.shapes, padded and signature(padded)
        case = shapes.case(inputs)
        if case and (case not in self._cases or (key and key not in self._graphs)):
            self._cases |= {case}
            if len(self._cases) > MAX_CASES:
                raise RuntimeError("its batches keep changing size")
            self._record(shapes.examples(inputs), shapes.oversize(inputs))
        elif self._has_changed():
            self._changes += 1
            if self._changes > MAX_CHANGES:
                raise RuntimeError("its settings keep changing")
            self._record([], None)
        graphs = self._graphs.get(key)
        if case and not graphs and self._plain_bytes:
            self._require_room(self._plain_bytes, "a long batch needs the memory that it holds")
            self._headroom.keep_free(self._plain_bytes)
            self._plain_bytes = 0
        return graphs

    def _has_changed(self) -> bool:
        if not (self._recorded and any(self._graphs.values())):
            return False
        return self._buffers is not self._parallel.gradient_buffers or self._recorded.has_changed()

    def _record(self, examples: list[Inputs], oversize: Inputs | None) -> None:
        """Record these shapes and all the earlier ones, and leave the model's state as it was."""
        if has_inner_hooks(self._tower):
            raise RuntimeError("a replay would not call the hooks on its layers")
        known = {key: one.inputs for key, one in self._graphs.items() if one}
        wanted = tree_map_only(Tensor, torch.clone, [*known.values(), *examples])
        wanted = {signature(one): one for one in wanted}
        too_large = dict.fromkeys(self._graphs.keys() - wanted.keys())
        self._headroom.measure_once()
        self._release()
        self._buffers = self._parallel.gradient_buffers
        passes = Passes(self._padded, self._buffers)
        held = [(one.grad, one.grad.clone()) for one in passes.weights if one.grad is not None]
        try:
            with self._padded.rehearsing():
                if oversize:
                    self._plain_bytes = max(self._plain_bytes, self._warm_up(passes, oversize)[1])
                self._graphs = too_large | self._record_each(passes, wanted)
        finally:
            for gradient, before in held:
                gradient.copy_(before)
        self._recorded = TowerSnapshot(self._tower)
        self._require_room(0, "it would leave only {:.1f} GiB of the GPU free")

    def _record_each(
        self, passes: Passes, examples: dict[Hashable, Inputs]
    ) -> dict[Hashable, Graphs | None]:
        trials = {key: self._warm_up(passes, example) for key, example in examples.items()}
        graphs: dict[Hashable, Graphs | None] = {}
        # Few batches need the largest sizes, so those go without a graph if memory is short.
        may_skip = self._padded.shapes.vary and not self._fallback.required
        room = self._recorder.free_bytes() - self._headroom.bytes if may_skip else inf
        least = min((needed for _, needed in trials.values()), default=0)
        # The largest comes first, so that the others find room in its memory.
        for key, (expected, needed) in sorted(trials.items(), key=lambda pair: -pair[1][1]):
            if needed == inf or needed > max(room / OF_A_PLAIN_PASS, least):
                graphs[key], self._plain_bytes = None, max(self._plain_bytes, needed)
            else:
                graphs[key] = recorded = Graphs(passes, self._recorder, examples[key])
                recorded.check(examples[key], expected)
        return graphs

    def _warm_up(self, passes: Passes, example: Inputs) -> tuple[Any, float]:
        """Return a plain pass's summary and the bytes that it needs: `inf` if it does not fit."""
        work = partial(self._recorder.warm_up, partial(passes.trial, example))
        return self._padded.if_it_fits(work) or (None, inf)

    def _require_room(self, needed: float, complaint: str) -> None:
        if self._fallback.required or not any(self._graphs.values()):
            return
        if (free := self._recorder.free_bytes()) < self._headroom.bytes + needed:
            raise RuntimeError(complaint.format(free / 2**30))

    def _supersede(self) -> None:
        """Have the latest pass let go of its graphs, whoever still holds its outputs."""
        if self._latest:
            self._latest.graphs = None

    def _release(self) -> None:
        self._supersede()
        self._graphs = {}
        self._recorder.start_afresh()


class _GraphedStart(StandIn):
    def __init__(self, tower: Tower, graphed: GraphedForward) -> None:
        super().__init__(tower, "start_forward")
        self._attributes, self._graphed = vars(tower), graphed

    def __call__(self, *inputs: Any) -> Callable[[], TowerOutput]:
        """Return before the output is there, unless a hook on the tower itself is to see it."""
        own = self._attributes
        is_watched = own["forward"] is not self._graphed or any(own[name] for name in HOOKS)
        return (self.replaced if is_watched else self._graphed.start)(*inputs)

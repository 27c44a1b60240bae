"""Notice a change to a tower that its CUDA graphs would not follow."""

from operator import attrgetter, getitem, is_
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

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

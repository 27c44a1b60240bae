"""A dict of fused optimizers, one for each group of parameters, on one schedule."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress, repeat
from operator import attrgetter, eq, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.sgd import sgd

from open_clap.errors import InputError
from open_clap.towers.base import towers_of
from training.distributed.parallel import is_sharded, own_shard, shard_like, unsharded
from training.optim.tuning import count_layers, depths
from training.settings.optim import GROUPS, OptimConfig

# ---- Muon: momentum, made orthogonal (Jordan et al., 2024). Under FSDP too, it sees whole
# matrices.
# An update is scaled to the size of AdamW's, so that one rate serves both (Liu et al., 2025).

# Five rounds of this odd polynomial bring singular values to between about 0.7 and 1.2.
ROUNDS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.7750, 2.0315
ADAMW_UPDATE_SIZE = 0.2


class Muon(Optimizer):
    """The Muon optimizer, for hidden matrices.

    Like torch's fused optimizers, it heeds its attributes `grad_scale` and `found_inf`.
    """

    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    alike.setdefault(weight.shape, []).append(weight)
            for weights in alike.values():
                self._update(weights, group["lr"], group["weight_decay"], group["momentum"])

    def _update(self, weights: list[Any], rate: float, decay: float, momentum: float) -> None:
        """Update matrices of one shape as a batch, which takes no more launches than one would."""
        taken, own = 1 - self.found_inf, [own_shard(weight) for weight in weights]
        gradients = [own_shard(weight.grad) for weight in weights]
        averages = [own_shard(self.state[weight]["momentum_buffer"]) for weight in weights]
        gradient = torch.stack(gradients).masked_fill_(self.found_inf.bool(), 0)
        if self.grad_scale is not None:
            gradient /= self.grad_scale.where(taken.bool(), 1)
        average = torch.stack(averages).lerp_(gradient, (1 - momentum) * taken)
        torch._foreach_copy_(averages, average.unbind())
        # Nesterov's look ahead, written over the gradient.
        gradient.lerp_(average, momentum)
        if is_sharded(weights[0]):
            torch._foreach_copy_(gradients, gradient.unbind())
            whole = orthogonalise(torch.stack([unsharded(weight.grad) for weight in weights]))
            update = torch.stack([*map(shard_like, whole, weights)])
        else:
            update = orthogonalise(gradient)
        size = ADAMW_UPDATE_SIZE * max(weights[0].shape) ** 0.5
        torch._foreach_sub_(
            own, (rate * taken * (decay * torch.stack(own) + size * update)).unbind()
        )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keep the singular vectors of (batch, rows, columns), and bring the values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x if x.is_cpu else x.bfloat16()
    for _ in range(ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=LINEAR)
    return x.float()


# ---- Which optimizer each parameter belongs to, whether it decays, and its share of the rate.

NamedParameters = dict[str, nn.Parameter]


class Group(NamedTuple):
    parameters: NamedParameters
    config: OptimConfig


def module_groups(model: nn.Module, config: OptimConfig) -> dict[str, Group]:
    """Split a model's parameters into the groups that each get an optimizer.

    They are `all`; or the text tower as `pretrained` and the rest as `new`; or else those of
    `GROUPS`.
    """
    names = GROUPS if config.groups else ("new", "pretrained") if config.split_opt else ("all",)
    groups = {name: Group({}, config.of_group(name)) for name in names}
    for name, parameter in model.named_parameters():
        side, _, part = name.partition(".")[0].partition("_")
        if config.groups:
            group = side if part == "tower" else "scales" if side == "logit" else "projections"
        else:
            group = names[-1] if (side, part) == ("text", "tower") else names[0]
        groups[group].parameters[name] = parameter
    return groups


def parameter_groups(
    parameters: NamedParameters, config: OptimConfig, model: nn.Module
) -> list[dict[str, Any]]:
    """Make an optimizer's groups. Weights decay; norms, scales and biases of any shape do not."""
    below_top = {
        parameter: count_layers(tower) + 1 - depth
        for tower in (towers_of(model) if config.layer_decay < 1 else [])
        for parameter, depth in depths(tower).items()
    }
    alike: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        decays = parameter.ndim >= 2 and "bias" not in name and config.optimizer != "adam"
        share = config.layer_decay ** below_top.get(parameter, 0)
        alike.setdefault((config.wd if decays else 0.0, share), []).append(parameter)
    return [
        {"params": members, "weight_decay": decay, "rate_share": share}
        for (decay, share), members in alike.items()
    ]


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The 2-D weights within the towers' blocks, and of the projections' first layers."""
    parts = [block for tower in towers_of(model) for block in tower.blocks()]
    parts += [one for name, one in model.named_modules() if name.endswith("_projection.0")]
    return {
        parameter
        for part in parts
        for name, parameter in part.named_parameters()
        if parameter.ndim == 2 and name.endswith("weight") and "embed" not in name
    }


# ---- Learning rates as a function of the step, so that there is no state to save.

WSD_DECAY_SHARE = 0.2


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate of the update that follows `step` earlier ones."""
    if step < (warmup := config.warmup_steps(total_steps)):
        return config.lr * (step + 1) / warmup
    progress = (step - warmup) / (total_steps - warmup)
    match config.schedule:
        case "cosine":
            return config.lr * (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return config.lr * (1 - progress)
        case "constant":
            return config.lr
        case "step":
            return config.lr * config.decay_factor ** (step // config.decay_steps[0])
        case "multi-step":
            return config.lr * config.decay_factor ** sum(step >= at for at in config.decay_steps)
        case "wsd":
            (length,) = config.decay_steps or [max(1, round(WSD_DECAY_SHARE * total_steps))]
            return config.lr * min(1, (total_steps - step) / length)


# ---- Torch's fused optimizers, made to take FSDP's shards and little of the host's time.

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class FusedAdamW(AdamW):
    """Torch's kernel without its sorting and checking of every tensor, which takes milliseconds.

    The parameters must be on one device, in one type, and have their state already.
    """

    @cached_property
    def _states(self) -> list[list[list[Tensor]]]:
        """For each group, its parameters' steps, means and squares."""
        by_group = ([self.state[one] for one in group["params"]] for group in self.param_groups)
        return [[[one[name] for one in states] for name in ADAM_STATE] for states in by_group]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take new tensors, as from `load_state_dict`."""
        vars(self).pop("_states", None)
        super().__setstate__(state)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        scale, skip = vars(self).get("grad_scale"), vars(self).get("found_inf")
        for group, states in zip(self.param_groups, self._states, strict=True):
            columns = [group["params"], [*map(attrgetter("grad"), group["params"])], *states]
            if not all(present := [*map(is_not, columns[1], repeat(None))]):
                columns = [[*compress(column, present)] for column in columns]
            weights, gradients, steps, means, squares = columns
            if not weights:
                continue
            torch._foreach_add_(
                steps, torch.ones_like(steps[0]) if skip is None else 1 - skip, alpha=1
            )
            options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
            options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False}
            options |= {"grad_scale": scale, "found_inf": skip}
            torch._fused_adamw_(weights, gradients, means, squares, [], steps, **options)


class ShardwiseSGD(SGD):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            sgd(
                [own_shard(weight) for weight in weights],
                [own_shard(weight.grad) for weight in weights],
                [own_shard(self.state[weight].get("momentum_buffer")) for weight in weights],
                fused=True,
                grad_scale=vars(self).get("grad_scale"),
                found_inf=vars(self).get("found_inf"),
                **{name: group[name] for name in ("lr", "momentum", "weight_decay")},
                **{name: group[name] for name in ("dampening", "nesterov", "maximize")},
            )


# ---- A dict of optimizers, one for each module group, on one clock.

# A group that Muon trains has AdamW for its other parameters, and this second entry.
MUON = "/muon"


class Optimizers(Mapping[str, Optimizer]):
    def __init__(self, model: nn.Module, groups: Mapping[str, Group], total_steps: int) -> None:
        """Optimize each group's trainable parameters."""
        self._groups, self._total_steps = {}, total_steps
        self._optimizers: dict[str, Optimizer] = {}
        for name, (parameters, config) in groups.items():
            if trainable := {key: one for key, one in parameters.items() if one.requires_grad}:
                self._groups[name] = Group(trainable, config)
                self._add(name, trainable, config, model)
        wants_muon = any(config.optimizer == "muon" for _, config in self._groups.values())
        if wants_muon and not any(name.endswith(MUON) for name in self):
            raise InputError("muon takes hidden 2-D weights, and none of them is trained by it")

    def __getitem__(self, name: str) -> Optimizer:
        return self._optimizers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._optimizers)

    def __len__(self) -> int:
        return len(self._optimizers)

    def rates(self, step: int) -> dict[str, float]:
        """Each group's learning rate in the update that follows `step` earlier ones."""
        groups = self._groups.items()
        return {name: learning_rate(one.config, step, self._total_steps) for name, one in groups}

    def parameters(self) -> NamedParameters:
        """Return the parameters that were trainable at the start, by name."""
        return {name: one for group in self._groups.values() for name, one in group[0].items()}

    def grad_norms(self) -> dict[str, Tensor]:
        """Compute the gradient's norm in each group that is still trained."""
        norms = {}
        for name, (parameters, _) in self._groups.items():
            if gradients := _in_blocks(parameters.values()):
                each = torch.stack(torch._foreach_norm(gradients))
                norms[name] = unsharded(torch.linalg.vector_norm(each))
        return norms

    def tensors(self) -> dict[str, Tensor]:
        """All their state, by `<parameter>.<kind>`. Rates and the like follow from the settings."""
        states = {key: state for one in self.values() for key, state in one.state.items()}
        return {
            f"{name}.{kind}": tensor
            for name, parameter in self.parameters().items()
            for kind, tensor in states.get(parameter, {}).items()
        }

    def scheduled(self, step: int, excess: Tensor | None, skip: Tensor) -> list[Optimizer]:
        """Return the optimizers, set to divide the gradients by `excess`, or to `skip` the update.

        Fused optimizers divide the gradient by their `grad_scale`, and leave weights and state
        alone if `found_inf` is 1. Both are read on the device, so the host never waits, and
        clipping costs no pass of its own.
        """
        rates = self.rates(step)
        for name, optimizer in self.items():
            for group in optimizer.param_groups:
                group["lr"] = rates[name.removesuffix(MUON)] * group["rate_share"]
            vars(optimizer).update(grad_scale=excess, found_inf=skip.float())
        return [*self.values()]

    def _add(
        self, name: str, parameters: NamedParameters, config: OptimConfig, model: nn.Module
    ) -> None:
        matrices = hidden_matrices(model) if config.optimizer == "muon" else set()
        for key, hidden in ((name, False), (name + MUON, True)):
            if some := {n: one for n, one in parameters.items() if (one in matrices) == hidden}:
                groups = parameter_groups(some, config, model)
                self._optimizers[key] = _create(groups, config, hidden)


def _in_blocks(parameters: Iterable[Tensor]) -> list[Tensor]:
    """List the gradients, with each tensor that some of them fill up in the place of those.

    CUDA graphs keep a tower's in one. Its norm takes the host less time than hundreds of norms.
    """
    gradients = [one for one in map(attrgetter("grad"), parameters) if one is not None]
    blocks = [*map(attrgetter("_base"), gradients)]
    names, tensors = [*map(id, blocks)], list[Tensor]()
    for name, block in dict(zip(names, blocks, strict=True)).items():
        views = [*compress(gradients, map(eq, names, repeat(name)))]
        is_full = block is not None and block.numel() == sum(map(Tensor.numel, views))
        tensors += [block] if is_full else views
    return tensors


def _create(groups: list[dict[str, Any]], config: OptimConfig, hidden: bool) -> Optimizer:
    optimizer: Optimizer
    if hidden:
        optimizer, moments = Muon(groups, config.muon_momentum), ["momentum_buffer"]
    elif config.optimizer == "sgd":
        optimizer = ShardwiseSGD(groups, momentum=config.momentum, fused=True)
        moments = ["momentum_buffer"] if config.momentum else []
    else:
        optimizer = FusedAdamW(
            groups, betas=(config.beta1, config.beta2), eps=config.eps, fused=True
        )
        moments = ["exp_avg", "exp_avg_sq"]
    # Made now and not in the first step, for a checkpoint to fill; and SGD would leave its own
    # uninitialised if that step were skipped.
    for parameter in (one for group in groups for one in group["params"]):
        optimizer.state[parameter].update({name: torch.zeros_like(parameter) for name in moments})
        if isinstance(optimizer, AdamW):
            optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer

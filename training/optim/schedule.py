"""Learning rates as a function of the step, so that there is no state to save."""

import math

from training.settings.optim import OptimConfig

WSD_DECAY_SHARE = 0.2


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate of the update that follows `step` earlier ones."""
    if step < config.warmup:
        return config.lr * (step + 1) / config.warmup
    progress = (step - config.warmup) / (total_steps - config.warmup)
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

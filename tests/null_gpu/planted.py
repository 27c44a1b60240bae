"""Faults to plant in the CUDA path, and things that users do in mid-run. See `observed.py`."""

import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from tests.null_gpu.null_gpu.patching import around
from training import train
from training.data.loader import _Ring
from training.speed.recorder import Recorder
from training.speed.replay import Graphs, Replay

# ---- Faults


def _during(owner, method, target, replacement):
    """Replace `target`, a dotted name, while a method runs."""

    @around(owner, method)
    def _(original, *given):
        with patch(target, replacement):
            return original(*given)


def no_wait_event():
    _during(_Ring, "receive", "torch.cuda.Stream.wait_event", lambda *_: None)


def no_record_stream():
    torch.Tensor.record_stream = lambda *_: None


def ring_reused_early():
    torch.cuda.Event.query = lambda _: True


def stale_static_input():
    Graphs.start_forward = lambda graphs, _: graphs._forward()


def empty_backward_graph():
    @around(Graphs, "__init__")
    def _(record, graphs, *given):
        record(graphs, *given)
        graphs._backward = lambda: None


def smallest_graph_is_off():
    @around(Graphs, "start_backward")
    def _(start, graphs, of_outputs):
        start(graphs, of_outputs)
        if graphs.outputs[0].shape[1] < 12:
            graphs.recorder.join()
            graphs.passes.gradients[0].mul_(2)


def towers_share_pool_and_stream():
    first = []

    @around(Recorder, "start_afresh")
    def _(start, recorder):
        start(recorder)
        first.append(recorder)
        recorder._pool, recorder._stream = first[0]._pool, first[0]._stream


def exchange_does_not_wait():
    """The ranks' all-reduce may then read a bucket before the graph has written it."""
    _during(Replay, "finish_backward", "training.speed.recorder.Recorder.join", lambda _: None)


def old_graphs_are_left_to_the_collector():
    """One that a loss term still holds is then destroyed after its successors are recorded."""
    late = []

    @around(Recorder, "start_afresh")
    def _(start, recorder):
        late.extend(recorder._graphs)
        recorder._graphs = []
        start(recorder)

    @around(train, "compute_gradient")
    def _(compute, *given):
        while late:
            late.pop().reset()
            torch.cuda.empty_cache()
        return compute(*given)


def window_kernel_ignores_seams():
    kernels = sys.modules["null_gpu.interpreter"].WINDOW_KERNELS
    for name, formula in kernels.items():
        kernels[name] = lambda a, b, c, regions, *rest, f=formula: f(a, b, c, 0 * regions, *rest)


def no_replay_check():
    Graphs.check = lambda *_: None


def no_recording():
    """Not a fault: the towers then run plainly, on the same padding as their graphs."""

    def refuse(*_):
        raise RuntimeError("as planned")

    Recorder.record = refuse


def sanitizer():
    """Not a fault: torch's own search for races between streams, which raises at one."""
    from torch.cuda._sanitizer import enable_cuda_sanitizer

    enable_cuda_sanitizer()


# ---- Events

_kept = []


def small_loss_scale(state, _):
    """The usual one overflows until it has fallen, at steps that rounding decides."""
    if not state.step:
        state.precision.scaler = torch.GradScaler(state.world.device.type, 256, growth_interval=2)


def overflow_in_step_3(state, batch):
    return replace(batch, audio=batch.audio * torch.inf) if state.step == 2 else None


def keep_the_last_outputs(state, _):
    """As a loss term with a memory of earlier embeddings would, and with them their graphs."""
    if not _kept:
        _kept.append(None)
        state.task.model.register_forward_hook(lambda *given: _kept.__setitem__(0, given[2]))


def change_a_tower_in_steps_2_to_4(state, _):
    model = state.task.model
    if state.step == 1:
        model.audio_tower.stretch = model.audio_tower.stretch.flip(1)
    if state.step == 2:
        model.audio_tower.input.norm.momentum = 0.9
    if state.step == 3:
        for layer in (one for one in model.text_tower.modules() if hasattr(one, "lora_A")):
            layer.scaling["default"] *= 30

import pytest
import torch

from open_clap import InputError
from tests.support.ranks import spawn
from tests.support.runs import column, flags, prepare, records, train, weights
from training.optim.optimizers import Muon, orthogonalise
from training.settings.flags import parse_settings
from training.train import compute_gradient, train_step

GROUPS = """
groups:
  audio: {optimizer: muon, lr: 2e-3}
  text: {optimizer: sgd, lr: 0.5, wd: 0.25, warmup: 0, schedule: multi-step, decay-steps: [2]}
  scales: {lr: 0}
"""


def config_with(text, folder):
    (folder / "config.yml").write_text(text)
    return f"--config {folder / 'config.yml'}"


def test_each_group_has_its_own_optimizer_schedule_and_norm(table, tmp_path):
    extra = config_with(GROUPS, tmp_path)
    state, batches, _ = prepare(flags(table, "unused", extra))
    kinds = {name: type(one).__name__ for name, one in state.optimizers.items()}
    assert kinds == {
        **dict.fromkeys(["audio", "projections", "scales"], "FusedAdamW"),
        **{"audio/muon": "Muon", "text": "ShardwiseSGD"},
    }
    compute_gradient(state, batch := next(batches))
    text = state.task.model.text_tower
    weight, norm = (
        text.embedding.weight,
        sum(p.grad.square().sum() for p in text.parameters()) ** 0.5,
    )
    expected = weight - 0.5 * (weight.grad + 0.25 * weight)
    state.task.model.zero_grad()
    train_step(state, batch)
    torch.testing.assert_close(weight, expected)

    train(table, run := tmp_path / "run", extra)
    assert column(run, "lr/text") == pytest.approx([0.5, 0.5, *[0.05] * 4])
    assert (column(run, "lr")[1], column(run, "lr/projections")[1]) == (2e-3, 5e-4)
    assert len(set(column(run, "logit_scale"))) == 1
    first = records(run)[0]
    parts = [value**2 for key, value in first.items() if key.startswith("grad_norm/")]
    assert len(parts) == 4 and sum(parts) == pytest.approx(first["grad_norm"] ** 2)
    assert first["grad_norm/text"] == pytest.approx(norm.item())
    saved = parse_settings(["--config", str(run / "config.yaml")])
    assert saved.optim == parse_settings(flags(table, run, extra)).optim
    train(table, run, extra)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groups:\n  vision: {lr: 1}", "line 2: the groups are audio, text"),
        ("groups:\n  text:\n    epochs: 3", "line 3: unknown key 'epochs'"),
        ("groups:\n  text: {lr: -1}", "in the group text, --lr must be at least 0"),
        ("groups: [text]", "expected lines of"),
        ("groups: {text: {lr: 1}}\nsplit-opt: true", "not both"),
        ("groups: {scales: {optimizer: muon}}", "muon takes hidden 2-D weights"),
    ],
)
def test_mistakes_in_groups_are_named(table, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        prepare(flags(table, "unused", config_with(text, tmp_path)))


def test_each_layer_has_a_share_of_the_rate_above_it(table):
    extra = "--amodel HTSAT-nano --layer-decay 0.5 --optimizer sgd --wd 0 --warmup 0 --lr 1"
    state, _, _ = prepare(flags(table, "unused", extra))
    model = state.task.model
    before = {name: one.clone() for name, one in model.named_parameters()}
    for one in state.optimizers.parameters().values():
        one.grad = torch.ones_like(one)
    for optimizer in state.optimizers.scheduled(0, None, torch.tensor(False)):
        optimizer.step()
    halvings = {
        **{"audio_projection.0": 0, "audio_tower.norm": 0, "audio_tower.patch_norm": 6},
        **{"audio_tower.layers.3.blocks.0.mlp.0": 1, "audio_tower.layers.0.blocks.0.mlp.0": 5},
        **{"audio_tower.layers.0.downsample.norm": 4, "text_tower.embedding": 2},
    }
    for name, count in halvings.items():
        moved = before[f"{name}.weight"] - model.get_parameter(f"{name}.weight")
        torch.testing.assert_close(moved, torch.full_like(moved, 0.5**count))


def test_muon_takes_hidden_matrices_only(table):
    state, _, _ = prepare(flags(table, "unused", "--amodel HTSAT-nano --optimizer muon"))
    taken = state.optimizers["all/muon"].state
    names = {name for name, one in state.task.model.named_parameters() if one in taken}
    endings = {".".join(name.split(".")[-2:]) for name in names}
    layers = ("qkv", "out", "attention_out", "0", "2", "reduction")
    assert endings == {f"{layer}.weight" for layer in layers}
    assert "text_projection.0.weight" in names and "text_projection.2.weight" not in names


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_follows_torchs_across_a_skipped_step(shape):
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizer = Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.2}], momentum=0.9)
    optimizer.state[ours]["momentum_buffer"] = torch.zeros(shape)
    reference = torch.optim.Muon([theirs], 0.1, 0.2, 0.9, adjust_lr_fn="match_rms_adamw")
    for skip, excess in ((0, 1), (1, torch.nan), (0, 4), (0, 1)):
        theirs.grad = torch.randn(shape)
        ours.grad = theirs.grad * excess
        vars(optimizer).update(
            grad_scale=torch.tensor(1.0 * excess), found_inf=torch.tensor(1.0 * skip)
        )
        optimizer.step()
        if not skip:
            reference.step()
    # Its polynomial is in bf16.
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()
    assert torch.linalg.svdvals(orthogonalise(start[None])).sub(0.93).abs().max() < 0.3


def test_muon_and_noise_on_uneven_shards_match_one_process(table, tmp_path):
    extra = "--optimizer muon --max-steps 3 --lr 0.01 --gradient-noise 1e-6 --grad-clip-norm 1"
    train(table, tmp_path / "one", extra)
    spawn(flags(table, tmp_path / "three", f"{extra} --parallel fsdp"), processes=3)
    start = prepare(flags(table, "unused", extra))[0].task.model.state_dict()
    one, three = weights(tmp_path / "one"), weights(tmp_path / "three")
    for name in one:
        assert (one[name] - three[name]).norm() <= 2e-3 * (one[name] - start[name]).norm(), name

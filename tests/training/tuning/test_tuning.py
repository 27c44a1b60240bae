import pytest
import torch

import open_clap
from open_clap import InputError
from tests.support.models import tiny_encoder, tiny_model
from tests.support.ranks import spawn
from tests.support.runs import flags, prepare, train, weights
from training.cli.main import main
from training.train import train_step


def changed_by_steps(table, extra):
    state, batches, _ = prepare(flags(table, "unused", f"--global-batch-size 4 {extra}"))
    model = state.task.model
    before = {name: one.clone() for name, one in model.state_dict().items()}
    for _ in range(2):
        train_step(state, next(batches))
    after = model.state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}, model


@pytest.mark.parametrize(
    ("extra", "frozen"),
    [
        ("--freeze-text", ["text_tower"]),
        ("--freeze-text-after 0 --freeze-audio", ["text_tower", "audio_tower"]),
        ("--freeze-text-layers 1", ["text_tower.embedding", "text_tower.transformer.blocks.0"]),
        ("--freeze-audio-layers 2", [f"audio_tower.{x}" for x in ("input", "patch", "layers.0")]),
    ],
)
def test_just_what_is_not_frozen_changes(table, extra, frozen):
    changed, model = changed_by_steps(table, f"--amodel HTSAT-nano --text-depth 2 {extra}")
    assert changed == {
        n for n in model.state_dict() if not n.startswith((*frozen, "logit_scale_t"))
    }


def test_more_layers_than_there_are_cannot_be_frozen(table):
    with pytest.raises(InputError, match="has only 5"):
        prepare(flags(table, "unused", "--amodel HTSAT-nano --freeze-audio-layers 6"))


def test_lora_trains_adapters_alone_and_saves_what_peft_would_merge(table, tmp_path, published):
    published("roberta-base")
    extra = f"--amodel HTSAT-nano --tmodel {tiny_encoder(tmp_path / 'text', 'roberta')} --kernels"
    changed, model = changed_by_steps(table, f"{extra} --lora-rank 2 --lora-alpha 6 --lr 0.03")
    in_towers = {name for name in changed if "_tower" in name}
    assert {name.split(".")[0] for name in in_towers} == {"audio_tower", "text_tower"}
    assert all(".lora_" in name for name in in_towers) and "audio_projection.0.weight" in changed
    open_clap.save(model, tmp_path / "model")
    merged = open_clap.load(tmp_path / "model")
    clip = table.parent / "0.wav"
    torch.testing.assert_close(merged.embed_audio(clip), model.embed_audio(clip))
    torch.testing.assert_close(merged.embed_text("a hum"), model.embed_text("a hum"))
    layer = model.audio_tower.layers[0].blocks[0].attention.qkv
    layer.merge()
    torch.testing.assert_close(
        merged.audio_tower.layers[0].blocks[0].attention.qkv.weight, layer.weight
    )


def test_a_sharded_lora_runs_checkpoint_is_its_model(table, model_folder, tmp_path):
    extra = f"--pretrained {model_folder} --lora-rank 2 --lora-towers audio --parallel fsdp"
    spawn(flags(table, tmp_path, f"{extra} --val-data {table} --freeze-text"), processes=2)
    start, tuned = open_clap.load(model_folder).state_dict(), weights(tmp_path)
    checkpoint = open_clap.load(tmp_path / "checkpoints" / "step_000000006")
    torch.testing.assert_close(checkpoint.state_dict(), tuned)
    name = "audio_tower.transformer.blocks.0.qkv.weight"
    assert torch.linalg.matrix_rank(tuned[name] - start[name], rtol=1e-3) == 2


def test_interpolation_lies_between_the_start_and_the_tuned_model(table, model_folder, tmp_path):
    train(table, tmp_path / "run", f"--pretrained {model_folder} --loss siglip")
    command = f"export --pretrained {tmp_path}/run --format open_clap --output {tmp_path}/model"
    main(f"{command} --interpolate 0.25 --start {model_folder}".split())
    start, tuned = open_clap.load(model_folder).state_dict(), weights(tmp_path / "run")
    expected = {name: 0.25 * one + 0.75 * start.get(name, one) for name, one in tuned.items()}
    torch.testing.assert_close(weights(tmp_path), expected)
    with pytest.raises(InputError, match="differ in audio_projection"):
        open_clap.interpolate(tiny_model(), tiny_model(embed_dim=8), 0.5)


@pytest.mark.parametrize(
    ("name", "deviation"),
    [("xavier", (2 / 160) ** 0.5), ("kaiming", 0.25), ("orthogonal", 128**-0.5)],
)
def test_initialisers_reach_only_what_is_not_pretrained(table, model_folder, name, deviation):
    model = prepare(flags(table, "unused", f"--init {name} --pretrained-text {model_folder}"))[
        0
    ].task.model
    layer = model.audio_tower.transformer.blocks[0].mlp[0]
    assert layer.weight.std().item() == pytest.approx(deviation, rel=0.04) and not layer.bias.any()
    is_orthogonal = torch.allclose(layer.weight.T @ layer.weight, torch.eye(32), atol=1e-5)
    assert is_orthogonal == (name == "orthogonal")
    expected = open_clap.load(model_folder).text_tower.state_dict()
    torch.testing.assert_close(model.text_tower.state_dict(), expected)


def test_the_summary_counts_each_modules_parameters(table, tmp_path):
    train(table, tmp_path, "--freeze-text --max-steps 1")
    rows = [line.split() for line in (tmp_path / "struct.txt").read_text().splitlines()]
    assert ["text_tower.embedding", f"{259 * 32:,}", "0"] in rows
    assert ["audio_projection", *[str(32 * 16 + 16 * 16 + 32)] * 2] in rows

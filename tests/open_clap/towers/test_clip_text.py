import pytest
import torch
from transformers import CLIPTextConfig, CLIPTextModel

from open_clap import model_config
from open_clap.towers.transformer import ClipText
from tests.support.models import tiny_model, unsettle


@pytest.mark.parametrize("quick", [False, True])
def test_matches_the_tower_in_transformers(quick):
    own = {"text_depth": 2, "text_heads": 4, "text_max_length": 77, "force_quick_gelu": quick}
    model = tiny_model(tmodel="transformer", tokenizer="bytes", **own)
    tower = unsettle(model.text_tower)
    size = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2}
    tokens = {"vocab_size": 259, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
    activation = "quick_gelu" if quick else "gelu"
    reference = CLIPTextModel(
        CLIPTextConfig(**size, **tokens, num_attention_heads=4, hidden_act=activation)
    )
    theirs = getattr(reference, "text_model", reference)
    theirs.embeddings.token_embedding = tower.embedding
    theirs.embeddings.position_embedding.weight = tower.positions
    theirs.final_layer_norm = tower.norm
    for ours, layer in zip(tower.layers, theirs.encoder.layers, strict=True):
        layer.layer_norm1, layer.layer_norm2 = ours.attention_norm, ours.mlp_norm
        layer.mlp.fc1, layer.mlp.fc2 = ours.mlp[0], ours.mlp[2]
        layer.self_attn.out_proj = ours.attention_out
        for name, weight, bias in zip(
            "qkv", ours.qkv.weight.chunk(3), ours.qkv.bias.chunk(3), strict=True
        ):
            getattr(layer.self_attn, f"{name}_proj").load_state_dict(
                {"weight": weight, "bias": bias}
            )

    ids, mask = model.tokenizer(["rain", "a dog barks, " * 20])
    expected = reference.eval()(ids, attention_mask=mask).pooler_output
    torch.testing.assert_close(tower(ids, mask).pooled, expected, atol=1e-5, rtol=1e-5)


def test_its_name_alone_gives_the_published_size():
    with torch.device("meta"):
        tower = ClipText(model_config(tmodel="transformer"), 49408)
    assert round(sum(parameter.numel() for parameter in tower.parameters()) / 1e6, 2) == 63.17

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from open_clap.towers.packing import lay_out, pack, unpack
from tests.support.models import tiny_encoder, tiny_model


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 77), min_size=1, max_size=80))
def test_each_token_gets_one_slot_and_sees_just_its_own_caption(lengths):
    if (layout := lay_out(lengths, 77)) is None:
        return
    assert layout.numel() < len(lengths) * max(lengths)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = (1 + torch.arange(mask.numel()).view_as(mask))[..., None].float()
    packed, visible = pack(tokens, layout)
    assert torch.equal(unpack(packed, layout, *mask.shape), tokens * mask[..., None])
    seen = unpack(visible[:, 0].float() @ packed, layout, *mask.shape)[:, 0]
    assert torch.equal(seen, (tokens * mask[..., None]).sum(1))


def test_real_lengths_fill_their_rows_in_a_few_shapes():
    batches = torch.empty(200, 128).log_normal_(2.57, 0.37).round().clamp(3, 77).long().tolist()
    layouts = [lay_out(lengths, 77) for lengths in batches]
    assert len({layout.shape for layout in layouts}) <= 4
    assert torch.cat([layout.flatten() >= 0 for layout in layouts]).float().mean() > 0.94


def test_captions_of_one_length_stay_padded():
    assert lay_out([33] * 64, 77) is None


@pytest.mark.parametrize(("family", "pooling"), [("roberta", "pooler"), ("bert", "mean")])
def test_packed_captions_give_the_same_embeddings_and_gradients(
    family, pooling, tmp_path, published
):
    published({"roberta": "roberta-base", "bert": "bert-base-uncased"}[family])
    model = tiny_model(tmodel=tiny_encoder(tmp_path, family), text_pooling=pooling).eval()
    ids, mask = model.tokenizer([f"a dog <pad> barks{' again' * (n * n % 19)}" for n in range(12)])
    layout, target = lay_out(mask.sum(1).tolist(), 77), torch.randn(12, 16)
    assert model.text_tower.packs and layout is not None
    results = []
    for one, model.text_tower.row_width in ((None, None), (layout, None), (layout, 77)):
        rows, weights = model.encode_text(ids, mask, one), list(model.text_tower.parameters())
        results.append([rows, *torch.autograd.grad(rows, weights, target)])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-5)

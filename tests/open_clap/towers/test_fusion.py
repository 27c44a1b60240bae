from copy import deepcopy

import pytest
import torch
from torch import nn

from open_clap import InputError
from open_clap.audio.fit import fit_clip, stack_clips
from open_clap.audio.recording import Recording
from open_clap.towers.fusion import MaskedBatchNorm
from tests.support.models import FUSION_TYPES, tiny_model, unsettle


@pytest.mark.parametrize("shape", [(5, 3, 7), (5, 3, 4, 2), (5, 3, 1)])
def test_masked_batch_norm_is_batch_norm_of_the_chosen_rows(shape):
    rows, x = torch.tensor([True, False, True, True, False]), torch.randn(shape, requires_grad=True)
    ours = unsettle(MaskedBatchNorm(3)).train()
    reference = (nn.BatchNorm1d if len(shape) == 3 else nn.BatchNorm2d)(3)
    reference.load_state_dict(ours.state_dict())
    found, expected = ours(x, rows)[rows], reference(x[rows])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())
    direction = torch.randn_like(found)
    gradients = [torch.autograd.grad(output, x, direction) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_no_chosen_row_leaves_the_statistics_alone():
    norm = unsettle(MaskedBatchNorm(3)).train()
    before = deepcopy(norm.state_dict())
    assert norm(torch.randn(2, 3, 4), torch.tensor([False, False])).isfinite().all()
    torch.testing.assert_close(norm.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("amodel", ["HTSAT-nano", "PANN-6"])
@pytest.mark.parametrize("fusion_type", FUSION_TYPES)
def test_a_clip_embeds_the_same_whatever_shares_its_batch(amodel, fusion_type):
    model = unsettle(tiny_model(amodel=amodel, enable_fusion=True, fusion_type=fusion_type))
    clips = [torch.randn(n) * torch.linspace(0, 0.3, n) for n in (50000, 9000, 16000, 20000)]
    together = model.embed_audio(clips, sample_rate=16000)
    alone = model.embed_audio(clips, sample_rate=16000, batch_size=1)
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)

    def with_crops_at(place):
        clip = fit_clip(Recording.in_memory(clips[0]), model.config.front_end, [place] * 3)
        return model.encode_audio(*stack_clips([clip]))[0]

    torch.testing.assert_close(with_crops_at(0.5), together[0], atol=1e-5, rtol=0)
    assert not torch.equal(with_crops_at(0.5), with_crops_at(0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"enable_fusion": True}, "spectrogram-transformer has no feature fusion"),
        ({"fusion_type": "aff_1d"}, "without --enable-fusion"),
        ({"data_truncating": "fusion"}, "go together"),
        ({"enable_fusion": True, "fusion_type": "aff"}, "one of daf_1d, aff_1d"),
    ],
)
def test_settings_that_make_no_sense_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        tiny_model(**changes)

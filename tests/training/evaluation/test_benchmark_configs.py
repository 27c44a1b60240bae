"""Each data set's config, on a miniature of its public download."""

import pytest

from tests.support.evaluations import run
from tests.support.sounds import tone, write_wav

CLIPS = range(8)


def lines(header, template):
    """Two labels and two folds, crossed."""
    rows = (template.format(n=n, label=n % 2, fold=1 + n // 4) for n in CLIPS)
    return "".join(f"{line}\n" for line in [*header, *rows])


AUDIOSET_TOP = ["# Segments csv created", "# YTID, start_seconds, end_seconds, positive_labels"]
AUDIOSET = lines(AUDIOSET_TOP, '--v{n}, 30.000, 40.000, "/m/{label},/m/both"')
DOWNLOADS = {
    "esc50": {
        "ESC-50-master/meta/esc50.csv": lines(
            ["filename,fold,target,category,esc10,src_file,take"],
            "{fold}-{n}-A.wav,{fold},{label},door_{label},True,{n},A",
        ),
        "audio": ["ESC-50-master/audio/{fold}-{n}-A.wav"],
    },
    "urbansound8k": {
        "UrbanSound8K/metadata/UrbanSound8K.csv": lines(
            ["slice_file_name,fsID,start,end,salience,fold,classID,class"],
            "{n}-3-0-0.wav,{n},58.5,62.5,1,{fold},{label},horn_{label}",
        ),
        "audio": ["UrbanSound8K/audio/fold{fold}/{n}-3-0-0.wav"],
    },
    "fsd50k": {
        "FSD50K.ground_truth/dev.csv": lines(
            ["fname,labels,mids,split"], '6{n},"Bell_{label},Music","/m/a,/m/b",train'
        ),
        "FSD50K.ground_truth/eval.csv": lines(
            ["fname,labels,mids"], '7{n},"Bell_{label},Music","/m/a,/m/b"'
        ),
        "audio": ["FSD50K.dev_audio/6{n}.wav", "FSD50K.eval_audio/7{n}.wav"],
    },
    "audioset": {
        "audioset/balanced_train_segments.csv": AUDIOSET,
        "audioset/eval_segments.csv": AUDIOSET,
        "audioset/class_labels_indices.csv": "index,mid,display_name\n0,/m/0,Speech\n"
        '1,/m/1,"Male speech, man speaking"\n2,/m/both,Music\n',
        "audio": ["audioset/balanced_train/Y--v{n}.wav", "audioset/eval/--v{n}_30.wav"],
    },
    "vggsound": {
        "vggsound/vggsound.csv": lines([], '--v{n},30,"cat, {label}",train')
        + lines([], '--v{n},125,"cat, {label}",test'),
        "audio": ["vggsound/video/--v{n}_000030.wav", "vggsound/video/--v{n}_000125.wav"],
    },
    "clotho": {
        "clotho_captions_evaluation.csv": lines(
            ["file_name,caption_1,caption_2,caption_3,caption_4,caption_5"],
            "take {n}.wav,a{n},b{n},c{n},d{n},e{n}",
        ),
        "audio": ["evaluation/take {n}.wav"],
    },
    "audiocaps": {
        "audiocaps/test.csv": "audiocap_id,youtube_id,start_time,caption\n"
        + "".join(f"{n}{j},v{n},20,caption {j} of {n}\n" for j in range(5) for n in CLIPS),
        "audio": ["audiocaps/test/v{n}.wav"],
    },
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_one_command_leads_from_the_download_to_the_number(
    model_folder, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    tables = dict(DOWNLOADS[name])
    for pattern in tables.pop("audio"):
        for n in CLIPS:
            path = tmp_path / pattern.format(n=n, fold=1 + n // 4)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_wav(path, tone((300, 3000)[n % 2] + n, 0.3, 8000), 8000)
    for path, text in tables.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    arguments = f"--config {name} --pretrained {model_folder}"
    if name in ("clotho", "audiocaps"):
        result = run("retrieval", arguments)
        assert result[f"{name}/num_captions"] == 40
    else:
        classes = run("zero_shot", arguments)[f"{name}/num_classes"]
        assert classes == (3 if name in ("fsd50k", "audioset") else 2)
        result = run("linear_probe", f"{arguments} --max-steps 100 --lp-lr 0.03")
        assert result.get(f"{name}/acc", result.get(f"{name}/map")) == 1
    assert (result[f"{name}/num_samples"], result[f"{name}/num_bad"]) == (8, 0)

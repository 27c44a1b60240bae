"""The headers of published data sets, with made-up rows, need no flag but `--audio-root`."""

import json

import pytest

from open_clap import InputError
from tests.support.sources import contents, items, open_source, write_files

AUDIOSET = """# Segments csv created Sun Mar  5 10:54:25 2017
# num_ytids=2, num_segs=2, num_unique_labels=2, num_positive_labels=3
# YTID, start_seconds, end_seconds, positive_labels
--aaaaaaaaa, 30.000, 40.000, "/m/01,/m/02"
Ybbbbbbbbbb, 0.000, 10.000, "/m/01"
"""
NAMES = 'index,mid,display_name\n0,/m/01,"Dog"\n1,/m/02,"Male speech, man speaking"\n'
WAVCAPS = [
    {"id": "Yaaa.wav", "caption": "Wind.", "audio": "wav_path", "duration": 10.0},
    {"id": 2219, "caption": "A bug.", "audio": "wav_path", "category": "['Nature']"},
]
WAVCAPS_CLIPS = [("flac/Yaaa.flac", ["Wind."], []), ("flac/2219.flac", ["A bug."], [])]
CASES = {
    "clotho.csv": (
        "file_name,caption_1,caption_2,caption_3,caption_4,caption_5\n"
        ' rain.wav,a,b,c,d,e\nrain.wav,f,g,h,i,j\n"wind, 2.wav",k,l,m,n,o\n',
        [
            (" rain.wav", [*"abcde"], []),
            ("rain.wav", [*"fghij"], []),
            ("wind, 2.wav", [*"klmno"], []),
        ],
    ),
    "audiocaps.csv": (
        "audiocap_id,youtube_id,start_time,caption\n1,aa,20,p\n2,-bb,30,q\n3,cc,0,r\n4,aa,20,s\n",
        [("aa.wav", ["p", "s"], []), ("Y-bb.wav", ["q"], []), ("cc_0.wav", ["r"], [])],
    ),
    "esc50.csv": (
        "filename,fold,target,category,esc10,src_file,take\n1-1-A-0.wav,1,0,dog,True,1,A\n",
        [("audio/1-1-A-0.wav", [], ["dog"])],
    ),
    "UrbanSound8K.csv": (
        "slice_file_name,fsID,start,end,salience,fold,classID,class\n"
        "1-3-0-0.wav,1,58.5,62.5,1,5,3,dog_bark\n",
        [("audio/fold5/1-3-0-0.wav", [], ["dog_bark"])],
    ),
    "musiccaps.csv": (
        "ytid,start_s,end_s,audioset_positive_labels,aspect_list,caption,author_id\n"
        """-aa,30,40,"/m/01,/m/02","['slow', 'sad']",A ballad.,4\n""",
        [("-aa.wav", ["A ballad."], [])],
    ),
    "fsd50k.csv": (
        'fname,labels,mids,split\n64760,"Electric_guitar,Music","/m/01,/m/02",train\n',
        [("64760.wav", [], ["Electric_guitar", "Music"])],
    ),
    "wavcaps.json": (json.dumps({"num_captions_per_audio": 1, "data": WAVCAPS}), WAVCAPS_CLIPS),
    "bare.json": (json.dumps(WAVCAPS), WAVCAPS_CLIPS),
    "audioset.csv": (
        AUDIOSET,
        [
            ("Y--aaaaaaaaa_30.000_40.000.wav", [], ["Dog", "Male speech, man speaking"]),
            ("Ybbbbbbbbbb.flac", [], ["Dog"]),
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_published_headers(tmp_path, name):
    text, expected = CASES[name]
    write_files(tmp_path / "meta", {name: text, "class_labels_indices.csv": NAMES})
    write_files(tmp_path / "root", [file for file, _, _ in expected])
    source = open_source(tmp_path / "meta" / name, "--audio-root", tmp_path / "root")
    assert contents(source) == expected and not source.omissions.dropped
    assert all(item.audio.is_whole for item in items(source))


def test_label_ids_need_their_names(tmp_path):
    write_files(tmp_path, {"eval.csv": AUDIOSET, "Ybbbbbbbbbb.wav": "b", "names.csv": NAMES})
    with pytest.raises(InputError, match="--label-names"):
        open_source(tmp_path / "eval.csv")
    named = open_source(tmp_path / "eval.csv", "--label-names", tmp_path / "names.csv")
    assert contents(named) == [("b", [], ["Dog"])]

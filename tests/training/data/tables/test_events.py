"""Event tables, in the forms in which they are distributed."""

import json

import pytest

from open_clap import Event, InputError
from tests.support.sources import catalog, contents, items, open_source, write_files
from training.data.source import Needs
from training.data.sources.spec import Spec

DOG, RAIN = Event(0.5, 2, "dog"), Event(1, 9.25, "rain, heavy")
BOTH = {"a.wav": [DOG, RAIN], "b.wav": []}
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)"
VIEWS = ("Waveform 1", "Spectrogram 1")


def opened(folder, files, location, *flags):
    write_files(folder, {"a.wav": "a", "b.wav": "b"} | files)
    return catalog(*flags).open(Spec.parse(str(folder / location)), needs=Needs(events=True))


def events(*given):
    return {
        item.file_name.rpartition("/")[2]: item.annotations.events for item in items(opened(*given))
    }


def test_desed(tmp_path):
    rows = [
        "a.wav\t1\t9.25\train, heavy",
        "b.wav\t\t\t",
        "a.wav\t0.5\t1.5\tdog",
        "a.wav\t1.5\t2\tdog",
    ]
    table = {"t.tsv": "\r\n".join(["filename\tonset\toffset\tevent_label", *rows])}
    assert events(tmp_path, table, "t.tsv") == BOTH
    source = opened(tmp_path, table, "t.tsv")
    assert source.column("labels").to_pylist() == [["rain, heavy", "dog", "dog"], []]
    captions = [item.annotations.texts(["{}!"]) for item in items(source)]
    assert captions == [["dog and rain, heavy!"], ["background noise!"]]
    # Where nothing reads times, its clips just have their labels.
    plain = open_source(tmp_path / "t.tsv")
    assert contents(plain) == [("a", [], ["rain, heavy", "dog"])] and not plain.omissions.dropped


def test_named_as_a_stretchs_the_times_still_cut_clips(tmp_path):
    table = {"t.csv": "audio,onset,offset,label\na.wav,1,2,dog"}
    (item,) = items(opened(tmp_path, table, "t.csv", "--start-column=onset", "--end-column=offset"))
    assert (item.audio.start, item.audio.end, item.annotations.events) == (1, 2, None)


def test_audioset_strong(tmp_path):
    rows = [
        "-a_b_30000\t0.5\t2\t/m/0bt9lr",
        "-a_b_30000\t1\t9.25\t/t/dd00038",
        "c_1_0\t0.5\t2\t/m/0bt9lr",
    ]
    files = {
        "strong.tsv": "\n".join(["segment_id\tstart_time_seconds\tend_time_seconds\tlabel", *rows]),
        **{
            "audio/Y-a_b_30.000_40.000.wav": "x",
            "audio/Y-a_b_0.000_10.000.wav": "y",
            "audio/c_1.flac": "z",
        },
    }
    with pytest.raises(InputError, match=r"put mid_to_display_name\.tsv beside it"):
        opened(tmp_path, files, "strong.tsv")
    files["mid_to_display_name.tsv"] = "/m/0bt9lr\tdog\n/t/dd00038\train, heavy\n"
    expected = {"Y-a_b_30.000_40.000.wav": [DOG, RAIN], "c_1.flac": [DOG]}
    assert events(tmp_path, files, "strong.tsv") == expected


@pytest.mark.parametrize("location", [".", "*.txt"])
def test_audacity(tmp_path, location):
    track = "5e-1\t2.000000\tdog\n\\\t200.0\t900.0\n"
    track += '1,000000\t9,250000\train, heavy\n3\t3\t"a\n4\t5\n'
    expected = {"a.wav": [DOG, RAIN, Event(3, 3.1, '"a'), Event(4, 5, "sound")], "b.wav": []}
    assert events(tmp_path, {"a.txt": track, "b.wav.txt": ""}, location) == expected


def test_raven_lists_a_selection_once_for_each_view(tmp_path):
    rows = [
        f"1\t{view}\t1\t{e.onset}\t{e.offset}\t90\t{e.label}" for e in (DOG, RAIN) for view in VIEWS
    ]
    files = {
        "a.Table.1.selections.txt": "\n".join([f"{RAVEN}\tWho", *rows]),
        "b.Table.1.selections.txt": f"{RAVEN}\tWho\n",
    }
    assert events(tmp_path, files, ".") == BOTH


def test_raven_over_several_files(tmp_path):
    header = f"{RAVEN}\tBegin Path\tFile Offset (s)\tWho\tNotes"
    rows = [
        "1\tS\t1\t0.5\t2\t9\tC:\\x\\a.wav\t0.5\tdog\t",
        "2\tS\t1\t61\t69.25\t9\tC:\\x\\b.wav\t1\train, heavy\t?",
    ]
    files = {"all.txt": "\n".join([header, *rows])}
    with pytest.raises(InputError, match="--label-column"):
        opened(tmp_path, files, "all.txt")
    assert events(tmp_path, files, "all.txt", "--label-column=who") == {
        "a.wav": [DOG],
        "b.wav": [RAIN],
    }
    files = {"all.txt": files["all.txt"].replace("File Offset", "Delta Time")}
    with pytest.raises(InputError, match=r"covers several files: add the measurement File Offset"):
        opened(tmp_path, files, "all.txt", "--label-column=who")


def test_json_lines_with_phrases(tmp_path):
    phrases = [
        {"phrase": "dog", "segments": [[0.5, 2.0], [5, 6]]},
        {"phrase": "rain, heavy", "segments": [[1, 9.25]]},
    ]
    rows = [
        {"audio_path": "a.wav", "caption": "A storm", "phrases": phrases},
        {"audio_path": "b.wav", "caption": "Wind"},
    ]
    files = {"t.jsonl": "\n".join(map(json.dumps, rows))}
    assert events(tmp_path, files, "t.jsonl") == {
        "a.wav": [DOG, RAIN, Event(5, 6, "dog")],
        "b.wav": None,
    }
    assert contents(open_source(tmp_path / "t.jsonl")) == [
        ("a", ["A storm"], []),
        ("b", ["Wind"], []),
    ]


def test_a_label_with_no_times_leaves_its_clip_without_any(tmp_path):
    table = {"t.csv": "filename,onset,offset,event_label\na.wav,1,2,dog\na.wav,,,rain"}
    ((*_, about, _),) = items(opened(tmp_path, table, "t.csv"))
    assert (about.labels, about.events) == (["dog", "rain"], None)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ("2,1,dog,", "ends at 1 s, before its onset at 2 s"),
        ("2,,dog,", "no onset or no offset"),
        ("1,2,,", "has times, and no label"),
        ("soon,2,dog,", "not in seconds"),
    ],
)
def test_bad_rows_are_named(tmp_path, cells, reason):
    table = {"t.csv": f"filename,onset,offset,event_label,x\na.wav,0.5,2,dog,\nb.wav,{cells}"}
    (bad,) = opened(tmp_path, table, "t.csv").omissions.bad
    assert "t.csv, line 3" in bad and reason in bad


def test_a_line_that_is_no_label_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt, line 2: is not a start, an end and a label"):
        opened(tmp_path, {"a.txt": "1\t2\tdog\nthe end"}, "a.txt")


def test_the_columns_of_events_do_not_displace_a_tables_others(tmp_path):
    header = "audio,caption,segment_id,onset,offset,event_label"
    table = {"t.csv": f"{header}\na.wav,A storm,s_1,5e-1,2,dog"}
    assert events(tmp_path, table, "t.csv") == {"a.wav": [DOG]}
    (item,) = items(open_source(tmp_path / "t.csv"))
    assert (item.id, item.annotations.labels) == ("a", [])

"""Whole runs on each kind of source."""

import json
import shutil
from collections import Counter

import pytest
import torch

from open_clap import FrontEndConfig, InputError
from tests.support.ranks import spawn
from tests.support.runs import column, flags, prepare, records, train
from tests.support.sounds import write_sounds
from tests.support.sources import numbers, write_files, write_shards
from training.data.data import Data
from training.distributed.world import World
from training.jobs.pack import pack_source
from training.settings.data import DataConfig
from training.settings.flags import parse_settings
from training.train import evaluate, train_step


def test_a_table_a_folder_and_shards_give_the_same_evaluation(table, tmp_path):
    for line in table.read_text().splitlines()[1:]:
        name, caption, label = line.split(",")
        files = {name: (table.parent / name).read_bytes(), f"{name}.txt": caption}
        write_files(tmp_path / "folder" / label, files)
    pack_source(
        DataConfig(), FrontEndConfig(), str(table), tmp_path / "shards", "original", 20, 4242
    )
    extra = f"--val-data table={table} {tmp_path / 'folder'} {tmp_path / 'shards'}"
    state, batches, _ = prepare(flags(table, "unused", extra))
    for batch in batches:
        train_step(state, batch)
    metrics = evaluate(state, state.task.validation)
    first, *others = (
        {key.removeprefix(name): metrics[key] for key in metrics if key.startswith(name)}
        for name in ("table/", "folder/", "shards/")
    )
    assert first["num_samples"] == 48 and "zero_shot_map" in first
    assert others == [pytest.approx(first, abs=1e-6)] * 2


@pytest.mark.parametrize("sizes", [[50], [1, 47, 2]])
@pytest.mark.parametrize("extra", ["", "--shuffle-block 2", "--group-by-length"])
def test_an_epoch_visits_each_clip_once_on_more_ranks_than_shards(tmp_path, sizes, extra):
    arguments = flags(write_shards(tmp_path, sizes), "unused", f"--max-steps 8 {extra}")
    state, batches, _ = prepare(arguments)
    steps = [numbers(batch) for batch in batches]
    first, second = ([n for step in epoch for n in step] for epoch in (steps[:4], steps[4:]))
    assert len(set(first)) == len(set(second)) == 48 and first != second

    settings, shares = parse_settings([*arguments, "--workers=2"]), []
    for rank in range(4):
        data = Data(settings, World(device=torch.device("cpu"), rank=rank, size=4))
        shares.append([numbers(b) for b in data.training_batches(state.task.model, range(8))])
    assert [[n for share in step for n in share] for step in zip(*shares, strict=True)] == steps


def test_each_sources_share_and_loss_are_logged_over_all_ranks(table, tmp_path):
    shards = write_shards(tmp_path / "numbers", [12])
    extra = f"--train-data {shards}::weight=3 --max-steps 5"
    spawn(flags(table, tmp_path / "run", extra), processes=2)
    lines = records(tmp_path / "run")
    assert sum(line["share/sounds"] for line in lines) / 5 == pytest.approx(0.25)
    for line in lines:
        parts = [line[f"share/{n}"] * line.get(f"loss/{n}", 0) for n in ("sounds", "numbers")]
        assert sum(parts) == pytest.approx(line["loss"], rel=1e-5)
    with pytest.raises(InputError, match="--train-data has changed"):
        train(table, tmp_path / "run", extra.replace("=3", "=2"))


def test_balanced_classes_and_similar_lengths_reach_the_batches(tmp_path):
    table = write_sounds(tmp_path, clips=48)
    table.write_text(table.read_text().replace(",middle_tone", ",low_hum"))
    _, batches, _ = prepare(flags(table, "unused", "--class-balanced --max-steps 4"))
    assert Counter(clip % 3 == 2 for batch in batches for clip in batch.clips) == {
        True: 24,
        False: 24,
    }

    _, batches, _ = prepare(flags(table, "unused", "--group-by-length --max-steps 4"))
    bounds = sorted((batch.lengths.min(), batch.lengths.max()) for batch in batches)
    assert all(bounds[at][1] <= bounds[at + 1][0] for at in range(3))
    with pytest.raises(InputError, match="no effect on HTSAT-nano"):
        train(table, tmp_path / "run", "--group-by-length --amodel HTSAT-nano")


def test_a_cut_off_shard_is_named_and_too_many_lost_clips_stop_the_run(tmp_path):
    shard = write_shards(tmp_path / "data", [200, 10, 40]) / "1.tar"
    shard.write_bytes(shard.read_bytes()[:8000])
    result = train(shard.parent, tmp_path / "run", f"--examples --val-data {shard} --max-steps 1")
    assert "1.tar: is cut off" in (tmp_path / "run" / "out.log").read_text()
    assert (result["1/num_samples"], result["1/num_bad"]) == (2, 8)
    (shard.parent / "2.tar").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)48 of the 250 clips.*1.tar.*2.tar"):
        train(shard.parent, tmp_path / "other")


def test_laions_layout_folds_and_exclusions_in_a_run_that_resumes_after_a_move(table, tmp_path):
    for split, sizes in {"train": [10, 10], "test": [5]}.items():
        write_shards(tmp_path / "here" / "Set" / split, sizes)
    write_files(tmp_path, {"ids.txt": "0\n"})
    extra = f"--datasetnames Set --exclude {tmp_path / 'ids.txt'} --datasetpath {tmp_path}"
    source, run = f"{table}::where=label=low_hum", tmp_path / "run"
    assert train(source, run, f"{extra}/here")["Set-test/num_samples"] == 5
    assert "33 training clips" in (run / "out.log").read_text()
    losses = column(run, "loss")
    shutil.rmtree(run / "model")
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    (tmp_path / "here").rename(tmp_path / "there")
    train(source, run, f"{extra}/there")
    assert column(run, "loss") == losses
    assert json.loads((run / "run.json").read_text())["settings"]["datasetnames"] == ["Set"]


def test_a_source_that_is_given_twice_gets_a_warning(table, tmp_path):
    train(table, tmp_path, f"--train-data {table} --max-steps 1")
    assert "repeats sounds, so an epoch has each" in (tmp_path / "out.log").read_text()

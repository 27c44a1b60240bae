import pytest
from torch.distributed.run import get_args_parser

import open_clap
from open_clap.errors import InputError, flag
from tests.support.models import tiny_model
from training.settings.config_file import shipped_configs
from training.settings.flags import parse_settings
from training.settings.schema import TYPES


@pytest.fixture
def parse(tmp_path):
    def parse(arguments, config=None, encoding="utf-8"):
        if config is not None:
            (tmp_path / "config.yaml").write_text(config, encoding=encoding)
            arguments += f" --config {tmp_path / 'config.yaml'}"
        return parse_settings(arguments.split())

    return parse


def test_flags_beat_the_config_which_beats_the_pretrained_model(parse, tmp_path):
    open_clap.save(tiny_model(), tmp_path / "model")
    config = f"pretrained: {tmp_path}\nclip-seconds: 2\nfmax: 7000\n"
    front_end = parse("--fmax 6000", config).model.front_end
    assert (front_end.fmax, front_end.clip_seconds, front_end.sample_rate) == (6000, 2, 16000)


def test_a_higher_layer_clears_the_alternative(parse):
    loop = parse(
        "--batch-size 4 --epochs 2 --val-frequency 3",
        "global-batch-size: 32\nmax-steps: 9\nval-every: 5",
    ).loop
    assert (loop.batch_size, loop.epochs, loop.val_frequency) == (4, 2, 3)
    assert (loop.global_batch_size, loop.max_steps, loop.val_every) == (None, None, None)
    assert parse("--global-batch-size 8").loop.batch_size is None
    assert parse("--name other", "output: runs/first").run.output is None


def test_switches_lists_and_unsetting(parse):
    config = "compile: true\nsplit-opt: yes\ngrad-clip-norm: 1\nval-data: [x.csv]"
    settings = parse("-- --no-compile --grad-clip-norm none --val-data a b --val-data=c", config)
    assert (settings.hardware.compile, settings.optim.split_opt) == (False, True)
    assert (settings.optim.grad_clip_norm, settings.data.val_data) == (None, ("a", "b", "c"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_values_mean_what_they_would_as_flags(parse, encoding):
    settings = parse("", "lr: 1e-4\r\nname: 007\r\nmax_steps: 010\r\nprompt: é {}\r\n", encoding)
    assert (settings.optim.lr, settings.run.name, settings.loop.max_steps) == (1e-4, "007", 10)
    assert settings.data.prompt == ("é {}",)


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("--warm-up 3", None, r"unknown flag --warm-up \(did you mean --warmup\?\)"),
        ("--warm 3", None, "unknown flag --warm"),
        ("--compile true", None, "unexpected value true"),
        ("--lr", None, "--lr: expected one argument"),
        ("--lr fast", None, "--lr should be a valid number, got 'fast'"),
        ("--lr nan", None, "--lr should be a finite number"),
        ("--precision fp8", None, "--precision should be .*'bf16'"),
        ("--batch-size 0", None, "--batch-size must be positive"),
        ("--batch-size 2 --global-batch-size 4", None, "not both"),
        ("--lr-new 0.1", None, "--lr-new has no effect without --split-opt"),
        ("--sample-rate 16000", None, "--fmax 14000 is above half"),
        ("--audio-width 30", None, "not a multiple of --audio-heads"),
        ("--prompt dog", None, "has no {}"),
        ("--report-to mlflow", None, "got 'mlflow'"),
        ("--config absent.yaml", None, "absent.yaml is neither a file nor one of .*demo"),
        ("--pretrained absent.pt", None, "absent.pt: no such file"),
        ("", "lr: 1\nepoch: 3", r"line 2: unknown key 'epoch' \(did you mean --epochs"),
        ("", "lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("", "epochs: 1.5", "line 1: epochs should be a valid integer"),
        ("", "lr: {peak: 1}", "only groups, losses and callbacks nest"),
        ("", "lr: [1", "cannot read the config"),
        ("", "- lr", "must hold lines of"),
        ("", "", "must hold lines of"),
    ],
)
def test_mistakes_are_named(parse, arguments, config, message):
    with pytest.raises(InputError, match=message):
        parse(arguments, config)


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_parse_by_name_and_by_path(parse, name, model_folder):
    more = f" --teacher {model_folder}" * name.startswith("distill")
    by_name, by_path = (parse(f"--config {one}{more}") for one in (name, shipped_configs()[name]))
    assert by_name == by_path != parse(more)


def test_torchrun_claims_no_flag_but_logs():
    theirs = get_args_parser()._option_string_actions
    ours = [flag(name) for name in TYPES] + [flag(f"no_{name}") for name in TYPES]
    assert [name for name in ours if any(other.startswith(name) for other in theirs)] == ["--logs"]

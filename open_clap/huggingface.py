"""Fetch encoders and tokenizers from the Hugging Face Hub or a folder."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from open_clap.errors import InputError
from open_clap.io.connections import TIMEOUT_SECONDS, hub_timeout
from open_clap.messages import first_line
from open_clap.plugins import is_plugin

if TYPE_CHECKING:
    from torch import nn

Location = str | Path
"""A name on the Hub, or a folder."""

ALIASES = {"roberta": "roberta-base", "bert": "bert-base-uncased", "bart": "facebook/bart-base"}

_lacking_allowed = ContextVar("lacking_allowed", default=False)


def split_revision(name: Location) -> tuple[str, str | None]:
    """Split `name@revision`, and spell out an alias. A folder's name may hold the sign too."""
    repository, _, revision = str(name).partition("@")
    if (
        not revision
        or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository)
        or Path(name).exists()
    ):
        repository, revision = str(name), ""
    return ALIASES.get(repository, repository), revision or None


def commit_of(name: str) -> str | None:
    """Return the commit that a model from the Hub was last fetched at; None for any other."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_revision(name.removeprefix("hf://"))
    with suppress(OSError, ValueError):
        path = try_to_load_from_cache(repository, "config.json", revision=revision)
        if isinstance(path, str) and not Path(name).exists():
            return Path(path).parent.name
    return None


@contextmanager
def fetching(what: str, name: Location) -> Iterator[dict[str, Any]]:
    """Yield `from_pretrained`'s keywords for a name. A failure to load becomes an `InputError`.

    transformers is kept quiet meanwhile: on every rank, it would draw a bar for an instant and list
    the heads that an encoder has no use for. Downloads keep their bars.
    """
    from safetensors import SafetensorError
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        repository, revision = split_revision(name)
        with hub_timeout(TIMEOUT_SECONDS):
            yield {"pretrained_model_name_or_path": repository, "revision": revision}
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"cannot load the {what} {str(name)!r}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def is_location(name: str) -> bool:
    """Whether an audio tower's name points to the Hub or a folder, not to one of ours."""
    return not is_plugin(name) and ("/" in name or (Path(name) / "config.json").is_file())


def read_architecture(what: str, name: Location, **overrides: Any) -> Any:
    from transformers import AutoConfig

    with fetching(what, name) as place:
        return AutoConfig.from_pretrained(**place, trust_remote_code=False, **overrides)


@contextmanager
def allowing_lacking_weights(allowed: bool) -> Iterator[None]:
    """Have `load_encoder` take files that lack tensors, as when a checkpoint will supply them."""
    token = _lacking_allowed.set(allowed)
    try:
        yield
    finally:
        _lacking_allowed.reset(token)


def load_encoder(what: str, name: Location, *, weights: bool, **overrides: Any) -> Any:
    """Build a model without its heads, with its published weights or with random ones.

    transformers gives random values to a tensor that the files lack. This refuses such files.
    """
    import torch
    from transformers import AutoModel

    architecture = read_architecture(what, name, **overrides)
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    with fetching(what, name) as place:
        if not weights:
            return AutoModel.from_config(architecture, **options)
        # With `use_kernels`, the default, layers on a GPU would download code from the Hub to run.
        options |= {"use_kernels": False, "ignore_mismatched_sizes": True}
        model, report = AutoModel.from_pretrained(
            **place, config=architecture, output_loading_info=True, **options
        )
    # No tower uses an encoder's decoder. RoBERTa is published without its pooler.
    spare = ("pooler.", "decoder.") if architecture.is_encoder_decoder else ("pooler.",)
    faults = [f"{key} is missing" for key in report["missing_keys"] if not key.startswith(spare)]
    faults += [
        f"{key} is {(*was,)}, not {(*fits,)}" for key, was, fits in report["mismatched_keys"]
    ]
    if faults and not _lacking_allowed.get():
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"the weights in {name} do not fit the {what} that its config.json describes: "
            f"{'; '.join(sorted(faults)[:3])}{more}. Save the model again with save_pretrained"
        )
    return model


def longest_stack(module: "nn.Module") -> list["nn.Module"]:
    """Find a model's repeated layers."""
    from torch import nn

    stacks = (child for child in module.modules() if isinstance(child, nn.ModuleList))
    return list(max(stacks, key=len, default=[]))


def encoder_front_end(extractor: Mapping[str, Any]) -> dict[str, Any]:
    """The front-end settings that the settings of an encoder's feature extractor amount to."""
    rate = extractor.get("sampling_rate", 16000)
    settings = {
        "sample_rate": rate,
        "fft_samples": extractor.get("n_fft", rate // 40),
        "hop_samples": extractor.get("hop_length", rate // 100),
        "fmax": rate / 2,
    }
    if "num_mel_bins" in extractor:
        return settings | {"mels": extractor["num_mel_bins"], "fmin": 20.0, "mel_scale": "htk"}
    if extractor.get("feature_size", 1) > 1:
        return settings | {"mels": extractor["feature_size"], "fmin": 0.0, "mel_scale": "slaney"}
    return settings

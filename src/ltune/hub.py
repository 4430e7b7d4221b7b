"""Finding a model on disk or on the Hub, short of loading its weights."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import constants, errors, try_to_load_from_cache
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

from ltune.cache_root import cache_root
from ltune.config import Config, ModelConfig
from ltune.errors import UserError, causes, first_line, require

HTTPError = httpx.HTTPError
"""Of whichever HTTP library this version of the Hub's client uses."""
_LOGIN = "set HF_TOKEN or run `hf auth login`"
_FLA_TYPES = re.compile(
    r"abc|comba|delta(_net|former)|(forgetting_)?transformer|gated_delta(net|product)|gla|gsa|hgrn2?|kda|lightnet|"
    r"linear_attn|log_linear_mamba2|mamba3|mesa_net|mla|mom|nsa|path_attn|retnet|rodimus|rwkv[67]|samba"
)
"""Models that flash-linear-attention adds to transformers when it is imported."""


def _statuses(error: BaseException) -> list[int]:
    return [cause.response.status_code for cause in causes(error) if isinstance(cause, errors.HfHubHTTPError)]


def explain(error: BaseException) -> str:
    """What a failed Hub request means, and what to do about it."""
    chain = causes(error)

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in chain)

    # The datasets library rewords these two, and drops their causes.
    if caused_by(errors.GatedRepoError) or "is a gated dataset" in str(error):
        return f"it is gated. Accept its terms on its Hub page, then {_LOGIN}."
    if caused_by(errors.RevisionNotFoundError):
        return "it has no such revision. Give a branch, tag or commit from its Hub page."
    if caused_by(errors.HFValidationError):
        return "there is no such path, and it is not a Hub id. Check the spelling."
    if caused_by(errors.RepositoryNotFoundError) or "doesn't exist on the Hub" in str(error):
        return f"there is no such path or Hub repository. Check the spelling; if it is private, {_LOGIN}."
    statuses = _statuses(error)
    if {401, 403} & set(statuses):
        return f"the Hub refused access. Check the name, then {_LOGIN} with a token that has access."
    if busy := [status for status in statuses if status == 429 or status >= 500]:
        return f"the Hub is busy or failing (HTTP {busy[0]}). Try again later."
    if 404 in statuses and not caused_by(errors.RemoteEntryNotFoundError):  # a mirror does not say what is missing
        return f"{constants.ENDPOINT} has no such repository, revision or file (HTTP 404). Check the spelling."
    if caused_by(errors.LocalEntryNotFoundError, ConnectionError, httpx.TransportError):
        if constants.HF_HUB_OFFLINE:
            return "that needs the Hub, and HF_HUB_OFFLINE is set. Unset it; one download fills the cache."
        return f"{constants.ENDPOINT} cannot be reached. Check the connection, or use a local copy."
    return getattr(error, "server_message", None) or first_line(error)


@contextmanager
def fetching(key: str, name: str) -> Iterator[None]:
    """Turn a library's failure to find or read `name` into a short error about the config key."""
    try:
        yield
    except ImportError as error:  # such as timm, for a vision tower
        raise UserError(f"{key}: cannot load {name}: {' '.join(str(error).split())}", key) from error
    except SafetensorError as error:
        raise UserError(f"{key}: a .safetensors file in {name} is cut short or damaged. Copy it again.", key) from error
    except (OSError, ValueError, HTTPError) as error:
        # Other errors advise trust_remote_code too, such as a failed request for a kernel's publisher.
        if "to allow custom code to be run" in str(error):
            raise UserError(
                f"{key}: {name} needs its own Python code. Read it, then set model.trust_remote_code to true.", key
            ) from error
        raise UserError(f"{key}: cannot load {name}: {explain(error)}", key) from error


def hub_options(model: ModelConfig, name: str | None = None) -> dict[str, Any]:
    """Arguments of `from_pretrained` for `name`. The revisions belong to the model's repository alone."""
    options: dict[str, Any] = {"cache_dir": model.cache_dir, "trust_remote_code": model.trust_remote_code}
    if name in (None, model.name_or_path):
        options["revision"] = model.revision
        if model.code_revision:
            options["code_revision"] = model.code_revision
    return options


def find_file(name: str, filename: str, revision: str, cache_dir: str | None) -> Path | None:
    """One file of a folder or repository, or None if it has none.

    transformers takes a Hub that does not answer for a missing file, which would change a template without a word.
    """
    try:
        found = cached_file(name, filename, revision=revision, cache_dir=cache_dir)
    except (OSError, ValueError, HTTPError) as error:
        # A mirror's 404 lacks the Hub's error header, so the client reports it as it does a dead connection.
        unanswered = 404 not in _statuses(error) and any(
            isinstance(cause, errors.LocalEntryNotFoundError | httpx.TransportError) for cause in causes(error)
        )
        # The cache also remembers which files a commit lacks.
        if (
            unanswered
            and not constants.HF_HUB_OFFLINE
            and not try_to_load_from_cache(name, filename, cache_dir, revision)
        ):
            raise UserError(
                f"Cannot tell whether {name} has a {filename}: {explain(error)}\n"
                "To go by the cache alone, set HF_HUB_OFFLINE=1."
            ) from error
        return None
    return Path(found) if found else None


def _add_fla_models(key: str, name: str, options: dict[str, Any]) -> bool:
    """Whether the model is then known. It is a last resort, as it also replaces transformers' Mamba and BitNet."""
    with fetching(key, name):
        kind = PreTrainedConfig.get_config_dict(name, **options)[0]["model_type"]
        if importlib.util.find_spec("fla"):
            importlib.import_module("fla.models")
    require(
        kind in CONFIG_MAPPING or not _FLA_TYPES.fullmatch(kind),
        f"{key}: {kind} is a model of flash-linear-attention, which needs a GPU. Run `pip install -U "
        "flash-linear-attention`. For gated delta layers on any device, use the model_type qwen3_5_text.",
        key,
    )
    return kind in CONFIG_MAPPING


def load_architecture(model: ModelConfig) -> PreTrainedConfig:
    """The transformers config of the model."""
    key = "model.config_name_or_path" if model.config_name_or_path else "model.name_or_path"
    name = model.config_name_or_path or model.name_or_path
    try:
        with fetching(key, name):
            return AutoConfig.from_pretrained(name, **hub_options(model, name))
    except UserError as error:
        is_unknown = "does not recognize this architecture" in str(error.__cause__)
        if is_unknown and _add_fla_models(key, name, hub_options(model, name)):
            return load_architecture(model)
        adapter = None
        with suppress(UserError):  # the first error says more
            adapter = find_file(name, "adapter_config.json", model.revision, model.cache_dir)
        require(
            not adapter,
            f"{key}: {name} is an adapter, not a model. Put its base model in model.name_or_path, and add\n"
            f"  model.adapter: {{name_or_path: {name}}}",
            key,
        )
        require(
            not Path(name).is_dir() or (Path(name) / "config.json").exists(),
            f"{key}: {name} has no config.json. Give a folder that save_pretrained wrote.",
            key,
        )
        raise


def rope_type(architecture: PreTrainedConfig) -> str:
    return (getattr(architecture.get_text_config(), "rope_parameters", None) or {}).get("rope_type", "default")


def max_positions(architecture: PreTrainedConfig) -> int | None:
    """None for a model that has no limit."""
    text = architecture.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if limit and rope_type(architecture) == "dynamic":  # it stretches only beyond that length
        limit = int(limit * text.rope_parameters.get("factor", 1))
    return limit if limit and limit > 0 else None


def known_stop_ids(model: ModelConfig, architecture: PreTrainedConfig) -> set[int]:
    """The tokens on which the base model's `generate` stops."""
    if model.from_scratch:
        return set()
    path = find_file(model.name_or_path, "generation_config.json", model.revision, model.cache_dir)
    settings = GenerationConfig.from_pretrained(path.parent) if path else architecture.get_text_config()
    ids = getattr(settings, "eos_token_id", None)
    return {ids} if isinstance(ids, int) else set(ids or ())


def identify(name: str, revision: str, cache_dir: str | None, filename: str = "config.json") -> str:
    """What a model or an adapter is, wherever it is kept: its commit on the Hub, or a digest of its folder."""
    path = Path(name)
    if not path.exists():
        found = find_file(name, filename, revision, cache_dir)
        return found.parent.name if found else revision
    digest = xxhash.xxh3_64()
    files = (
        [path]
        if path.is_file()
        else sorted([*path.glob(filename), *path.glob("*.safetensors"), *path.glob("*model*.bin")])
    )
    for file in files:
        # Samples from all over each file tell two models apart without reading gigabytes.
        size = file.stat().st_size
        with file.open("rb") as content:
            for offset in range(0, size, max(size // 256, 2**16)):
                content.seek(offset)
                digest.update(content.read(2**16))
    return f"local-{digest.hexdigest()}"


def identify_base(config: Config) -> str:
    model = config.model
    name = (model.from_scratch and model.config_name_or_path) or model.name_or_path
    return identify(name, model.revision, model.cache_dir)


def identify_adapter(config: Config) -> str | None:
    adapter, cache_dir = config.model.adapter, config.model.cache_dir
    return identify(adapter.name_or_path, adapter.revision, cache_dir, "adapter_config.json") if adapter else None


def cache_folder(config: Config) -> Path:
    return cache_root(config.data.cache_dir)

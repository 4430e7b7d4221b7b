"""Publishing to the Hub. The token comes from HF_TOKEN or the Hub login, never from the config."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import httpx

from ltune.config import Config
from ltune.errors import UserError, first_line, require
from ltune.hub import HTTPError, explain

log = logging.getLogger(__name__)

T = TypeVar("T")
_WAITS = (1, 2, 4, 8, 8)
_WEIGHT_FILES = ["adapter_config.json", "adapter_model.safetensors", "config.json", "model*.safetensors*"]
"""A pushed folder replaces these. Beside a merged model, transformers would load an earlier adapter instead."""


def _is_passing(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status in (429, 500, 502, 503, 504) or isinstance(error, httpx.TransportError)


def _patiently(request: Callable[[], T]) -> T:
    """The Hub's client retries transfers, on these errors and with these waits, but not these requests."""
    for seconds in _WAITS:
        try:
            return request()
        except HTTPError as error:
            if not _is_passing(error):
                raise
            log.warning(f"The Hub did not answer ({first_line(error)}). Trying again in {seconds} s.")
        time.sleep(seconds)
    return request()


def check_access(config: Config) -> str | None:
    """Create the repository if need be, and make sure that it can be written. Returns its full id."""
    options, model = config.export, config.model
    if not (name := options.repo_id):
        return None
    require(get_token(), "export.repo_id needs a Hub token that can write. Set HF_TOKEN, or run `hf auth login`.")
    api = HfApi()
    try:
        repo_id = _patiently(lambda: api.create_repo(name, private=options.private, exist_ok=True)).repo_id
        require(
            repo_id not in (model.name_or_path, model.adapter and model.adapter.name_or_path),
            f"export.repo_id: {repo_id} is what this run starts from. A push would replace it, so choose another.",
        )
        _patiently(lambda: api.auth_check(repo_id, write=True))
        is_private = _patiently(lambda: api.repo_info(repo_id)).private
    except errors.HFValidationError:
        raise UserError(f"export.repo_id: {options.repo_id} is not of the form user/name.") from None
    except (HTTPError, OSError, ValueError) as error:
        raise UserError(f"export.repo_id: cannot write to {options.repo_id}: {explain(error)}") from None
    require(
        is_private or not options.private,
        f"export.repo_id: {repo_id} exists and is public. Choose another name, or set export.private to false.",
    )
    return repo_id


def push(path: Path, config: Config, retry: str) -> str:
    """Upload a folder's files, or one file, in one commit.

    Returns the address. `retry` is the command that repeats it.
    """
    try:
        repo_id = check_access(config)
        assert repo_id
        folder, patterns = (path, None) if path.is_dir() else (path.parent, [path.name])
        HfApi().upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            allow_patterns=patterns,
            delete_patterns=_WEIGHT_FILES if path.is_dir() else None,
            commit_message="Upload with ltune",
        )
    except (UserError, HTTPError, OSError, ValueError, RuntimeError) as error:
        reason = error if isinstance(error, UserError) else explain(error)
        raise UserError(
            f"The push failed: {reason}\nEverything is saved in {path}. Try again with:\n  {retry}"
        ) from None
    return f"{HfApi().endpoint}/{repo_id}"

"""Publishing to the Hub. The token comes from HF_TOKEN or the Hub login, never from the config."""

from pathlib import Path

from huggingface_hub import HfApi, errors, get_token

from ltune.config import ExportConfig
from ltune.errors import UserError, require
from ltune.hub import HTTPError, explain

_WEIGHT_FILES = ["adapter_config.json", "adapter_model.safetensors", "config.json", "model*.safetensors*"]
"""A pushed folder replaces these. Beside a merged model, transformers would load an earlier adapter instead."""


def check_access(options: ExportConfig) -> str | None:
    """Create the repository if need be, and make sure that it can be written. Returns its full id."""
    if not options.repo_id:
        return None
    require(get_token(), "export.repo_id needs a Hub token that can write. Set HF_TOKEN, or run `hf auth login`.")
    api = HfApi()
    try:
        repo_id = api.create_repo(options.repo_id, private=options.private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
        is_private = api.repo_info(repo_id).private
    except errors.HFValidationError:
        raise UserError(f"export.repo_id: {options.repo_id} is not of the form user/name.") from None
    except (HTTPError, OSError, ValueError) as error:
        raise UserError(f"export.repo_id: cannot write to {options.repo_id}: {explain(error)}") from None
    require(
        is_private or not options.private,
        f"export.repo_id: {repo_id} exists and is public. Choose another name, or set export.private to false.",
    )
    return repo_id


def push(path: Path, options: ExportConfig, retry: str) -> str:
    """Upload a folder's files, or one file, in one commit.

    Returns the address. `retry` is the command that repeats it.
    """
    try:
        repo_id = check_access(options)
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

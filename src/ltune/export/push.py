"""Publishing to the Hub. The token comes from HF_TOKEN or the Hub login, never from the config."""

import logging
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from ltune.config import Config
from ltune.errors import UserError, require
from ltune.export.contents import MODEL_FILE, as_published, exported_files
from ltune.hub import HTTPError, explain
from ltune.run.run import Run
from ltune.run.status import update_status

log = logging.getLogger(__name__)


def _is_transient(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status in (429, 500, 502, 503, 504) or isinstance(error, httpx.TransportError)


def _announce(state: RetryCallState) -> None:
    log.warning(f"The Hub is busy, or did not answer. Trying again in {state.upcoming_sleep:g} s.")


_retrying = Retrying(
    retry=retry_if_exception(_is_transient),
    stop=stop_after_attempt(6),
    wait=wait_exponential(max=8),
    before_sleep=_announce,
    reraise=True,
)
"""The Hub's client retries transfers, on these errors and with these waits, but not these requests."""


def check_access(config: Config) -> str | None:
    """Create the repository if need be, and make sure that it can be written. Returns its full id."""
    options, model = config.export, config.model
    if not (name := options.repo_id):
        return None
    require(get_token(), "export.repo_id needs a Hub token that can write. Set HF_TOKEN, or run `hf auth login`.")
    api = HfApi()
    try:
        repo_id = _retrying(api.create_repo, name, private=options.private, exist_ok=True).repo_id
        require(
            repo_id not in (model.name_or_path, model.adapter and model.adapter.name_or_path),
            f"export.repo_id: {repo_id} is what this run starts from. A push would replace it, so choose another.",
        )
        _retrying(api.auth_check, repo_id, write=True)
        is_private = _retrying(api.repo_info, repo_id).private
    except errors.HFValidationError:
        raise UserError(f"export.repo_id: {options.repo_id} is not of the form user/name.") from None
    except (HTTPError, OSError, ValueError) as error:
        raise UserError(f"export.repo_id: cannot write to {options.repo_id}: {explain(error)}") from None
    require(
        is_private or not options.private,
        f"export.repo_id: {repo_id} exists and is public. Choose another name, or set export.private to false.",
    )
    return repo_id


def push(run: Run, path: Path, retry: str) -> str:
    """Upload the export at `path` in one commit, and return the address. `retry` is the command that repeats it."""
    files, api = exported_files(run, path), HfApi()
    update_status(run.folder, step=run.step)
    try:
        repo_id = check_access(run.written)
        assert repo_id
        held = _retrying(api.list_repo_files, repo_id) if any(map(MODEL_FILE.fullmatch, files)) else []
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in held if MODEL_FILE.fullmatch(name) and name not in files),
            *(CommitOperationAdd(name, as_published(file)) for name, file in files.items()),
        ]
        api.create_commit(repo_id, operations, commit_message="Upload with ltune")
    except (UserError, HTTPError, OSError, ValueError, RuntimeError) as error:
        reason = error if isinstance(error, UserError) else explain(error)
        raise UserError(
            f"The push failed: {reason}\nEverything is saved in {path}. Try again with:\n  {retry}"
        ) from None
    return f"{api.endpoint}/{repo_id}"

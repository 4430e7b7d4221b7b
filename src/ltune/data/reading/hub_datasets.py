"""A Hub dataset at the revision and subset that were asked for, with or without the Hub."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard, constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from ltune.config import Source
from ltune.errors import UserError, require
from ltune.hub import HTTPError, explain


def _known_commit(source: Source) -> str | None:
    """What the revision stood for when the Hub was last asked."""
    revision = source.revision or "main"
    ref = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=source.path, repo_type="dataset"), "refs", revision)
    if ref.is_file():
        return ref.read_text(encoding="utf-8").strip()
    return revision if re.fullmatch(r"[0-9a-f]{7,40}", revision) else None


def _default_subset(source: Source) -> str | None:
    card = try_to_load_from_cache(source.path, "README.md", revision=source.revision, repo_type="dataset")
    subsets = DatasetCard.load(card, ignore_metadata_errors=True).data.get("configs") if isinstance(card, str) else None
    if not subsets:
        return "default"
    defaults = (s for s in subsets if len(subsets) == 1 or s.get("default") or s["config_name"] == "default")
    return next((subset["config_name"] for subset in defaults), None)


def _right_copy(source: Source, part: str, newest: Any, cache_dir: str | None) -> Any:
    """Without the Hub, the library takes its newest copy, whatever that is of. A copy's folder is named by commit."""
    failure = f"data.{part}: the Hub did not provide {source.path}, and the cache has no copy that is known to be of"
    subset = newest.config.name
    require(
        source.subset or subset == _default_subset(source),
        f"{failure} its default subset. Connect to the Hub, or add `subset: {subset}` to the source.",
    )
    commit = _known_commit(source)
    copies = sorted(Path(newest.cache_dir).parent.glob(f"{commit}*/dataset_info.json")) if commit else []
    copies = [path.parent for path in copies if not path.parent.suffix]  # an unfinished one ends in .incomplete
    require(
        copies,
        f"{failure} the revision {source.revision or 'main'}. Connect to the Hub, or use the copy that there is, "
        f'with `revision: "{newest.hash}"` in the source.',
    )
    names = {"repo_id": source.path, "dataset_name": newest.dataset_name, "config_name": subset}
    return type(newest)(cache_dir=cache_dir, version=str(newest.config.version), hash=copies[0].name, **names)


def load_splits(source: Source, part: str, streaming: bool, cache_dir: str | None) -> Any:
    """As `load_dataset` does, with a look at what it is about to load."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(
            source.path, source.subset, revision=source.revision, cache_dir=cache_dir
        )
        if builder.name == "cache":
            builder = _right_copy(source, part, builder, cache_dir)
        if streaming:
            return builder.as_streaming_dataset()
        builder.download_and_prepare()
        return builder.as_dataset()
    except (OSError, ValueError, RuntimeError, HTTPError, datasets.exceptions.DatasetsError) as error:
        # The library's message about a wrong subset lists the right ones on its second line.
        advice = " ".join(str(error).splitlines()[:2]) if "onfig" in str(error) else explain(error)
        raise UserError(f"data.{part}: cannot load {source.path}: {advice}") from error

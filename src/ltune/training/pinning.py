"""A stream from the Hub is read at one commit for the whole run. Its rows are out of reach of any fingerprint."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from huggingface_hub import HfApi

from ltune.config import Config, Source
from ltune.data.reading.sources import is_hub_id
from ltune.hub import HTTPError

Commits = dict[str, str]
"""By each dataset's name and the revision that the config asks for."""


def _key(source: Source) -> str:
    return f"{source.path}@{source.revision or 'main'}"


def latest_commits(config: Config) -> Commits:
    commits = {}
    for source in config.data.sources("train") if config.data.streaming else []:
        with suppress(OSError, ValueError, HTTPError):  # reading it will say what is wrong
            if is_hub_id(source.path) and (commit := HfApi().dataset_info(source.path, revision=source.revision).sha):
                commits[_key(source)] = commit
    return commits


def at_commits(config: Config, commits: Commits) -> Config:
    def pinned(entry: str | dict[str, Any]) -> str | dict[str, Any]:
        if not (commit := commits.get(_key(Source.parse(entry, "data.train")))):
            return entry
        return ({"path": entry} if isinstance(entry, str) else entry) | {"revision": commit}

    train = config.data.train
    sources = list(map(pinned, train)) if isinstance(train, list) else pinned(train)
    return replace(config, data=replace(config.data, train=sources))

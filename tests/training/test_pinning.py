"""A streamed dataset that changes on the Hub while its run is interrupted."""

import uuid

import pytest

from ltune.errors import Stopped
from tests.support.callbacks import named
from tests.support.runs import assert_same_run, jsonl, saved_config, sums


def test_a_resume_reads_the_commit_that_the_run_began_with(work, hub):
    name, rows = f"team/sums{uuid.uuid4().hex[:8]}", sums(130)
    began = hub.add(name, {"train.jsonl": jsonl(rows).encode()})
    options = {"data.train": name, "data.streaming": True, "data.global_batch_size": 40, "trainer.max_steps": 3}
    unbroken = work.fit(options, name="unbroken")
    with pytest.raises(Stopped):
        work.fit(options | named("Signal", step=1))
    hub.add(name, began.files, revision="earlier")
    hub.add(name, {"train.jsonl": jsonl(rows[:100] + rows[:30]).encode()})
    run = work.fit(options, "--ckpt_path", "last")
    assert_same_run(run, unbroken)
    assert saved_config(run)["data.train.revision"] == began.commit
    work.ltune("fit", "--config", run / "config.yaml", "--ckpt_path", "last")
    assert "data.train" not in work.stderr

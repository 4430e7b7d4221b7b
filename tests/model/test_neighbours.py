"""A row gets what it gets alone, also where the longest row of a batch would choose the rotary frequencies."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import ltune
from ltune.engine.coroutines import Request
from ltune.engine.generate import complete, generate
from ltune.engine.sampling import Sampling
from ltune.loading.networks import load_fast
from tests.support.models import tiny
from tests.support.runs import SGD, chat, column, relative_error, weights

LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 8.0}
SCALINGS = {
    "longrope": {"max_position_embeddings": 256, "rope_parameters": LONG | {"original_max_position_embeddings": 32}},
    "dynamic": {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
}


@pytest.fixture(params=SCALINGS)
def options(request, work):
    config = shutil.copytree(tiny(), work.path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | SCALINGS[request.param]))
    rows = [chat("Hello there, 12 plus 7?", "1" * length) for length in (3, 90, 7, 50, 12, 11)]
    data = {"data.train": work.write("a.jsonl", rows), "data.global_batch_size": 6}
    return SGD | data | {"model.name_or_path": "base", "model.quantization": None}


@pytest.mark.parametrize("flatten", [True, False])
def test_each_row_trains_as_it_runs_alone_in_plain_transformers(work, options, flatten):
    run = work.fit(options | {"model.speed.flatten": flatten})
    assert "a row of over 32 tokens" in work.stderr
    total = count = 0
    for (sequence,) in work.data(options).train_set:  # a new model for each, since dynamic scaling remembers
        ids, labels = (torch.tensor(array).long()[None] for array in (sequence.ids, sequence.labels))
        total += AutoModelForCausalLM.from_pretrained("base")(ids, labels=labels, num_items_in_batch=1).loss.item()
        count += sequence.trained.sum()
    assert column(run, "train/loss") == pytest.approx([total / count], rel=1e-5)
    assert relative_error(weights(run), weights(work.fit(options | {"data.micro_batch_size": 1}, name="one"))) < 1e-5


def test_each_prompt_is_answered_as_it_is_alone(work, options):
    network = load_fast(ltune.Run(work.fit(options)))
    prompts = [list(range(5, 5 + length)) for length in (18, 60, 20, 30, 45)]
    requests = [Request(prompt, Sampling(6)) for prompt in prompts]
    together = dict(generate(network, requests))
    assert [together[n].ids for n in range(5)] == [complete(network, request).ids for request in requests]

"""Tiny models that stop or call tools often enough, and runs that sample."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks import trl_rollouts
from ltune.engine import reads
from tests.support.models import tiny
from tests.support.runs import SGD, column, relative_error

SCATTERED = "benchmarks.recorded.scattered"
STEADY = SGD | {"optimizer.schedule": "constant", "trainer.gradient_clip_val": 0}


@cache
def stopping():
    """Its answers have many lengths: about one token in eight is the stop token."""
    model, folder = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny()),
        tempfile.mkdtemp(dir=os.environ["HF_HOME"]),
    )
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0], model.lm_head.weight[:, 0] = 3, 0
        model.lm_head.weight[model.config.eos_token_id] = torch.eye(64)[0] * 1.2
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny()).save_pretrained(folder)
    return Path(folder)


def grpo(**arguments):
    objective = {"name": "grpo", "rewards": [SCATTERED], "samples": 4, "max_new_tokens": 8} | arguments
    return STEADY | {"model.name_or_path": str(stopping()), "objective": objective}


def teacher(**changes):
    return str(tiny("qwen2", hidden_size=96, **changes))


def distilling(**arguments):
    objective = {"name": "distill", "teacher": teacher()} | arguments
    return STEADY | {"model.name_or_path": str(stopping()), "objective": objective}


def rollouts(run, name="rollouts.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def answers(run):
    return [answer for group in rollouts(run) for answer in group["answers"]]


def assert_equals_trl(work, options, recorded):
    """The losses and the whole movement of an adapter that is not zero. It returns the run and TRL's logs."""
    name, objective = options["model.name_or_path"], options["objective"]
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, r=4)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), settings)
    for key, weight in model.named_parameters():
        weight.data *= 0.05 if "lora_B" in key else 1
    model.save_pretrained("start")
    options = options | {"model.quantization": None, "model.adapter.name_or_path": "start"}
    work.write(
        "train.jsonl", [{"prompt": f"What is {n}?" + " Hello" * (n % 3), "response": "7" * n} for n in range(1, 13)]
    )
    run = work.fit(options | {"objective": objective | {"name": f"benchmarks.recorded.{recorded}"}})
    batches, tokenizer = rollouts(work.path, "answers.jsonl"), transformers.AutoTokenizer.from_pretrained(name)
    plain = {"output_dir": "trl", "optim": "sgd", "learning_rate": options["optimizer.lr"], "max_grad_norm": 0}
    logs = trl_rollouts.train(objective, model, tokenizer, batches, **plain)["logs"]
    losses = [log["loss"] for log in logs]
    if objective.get("loss") == "rloo" and not objective.get("train_cut", True):
        # TRL gives a masked answer a ratio of 1, so its loss keeps minus that answer's advantage, without a gradient.
        kept = [answer["advantage"] * (answer["ended"] != "stop") for answer in answers(run)]
        losses = (losses + np.reshape(kept, (len(logs), -1)).mean(1)).tolist()
    assert column(run, "train/loss") == pytest.approx(losses, abs=1e-5)
    start, ours = (peft.load_peft_weights(str(folder)) for folder in ("start", run / "adapter"))
    moves = ({key: end[key] - start[key] for key in start} for end in (ours, peft.get_peft_model_state_dict(model)))
    assert relative_error(*moves) < 1e-4
    return run, logs


def script(monkeypatch, write):
    """Make the sampler draw `write(prompt, coin)` a character at a time, which no tokenizer would, and then stop.

    The log-probabilities are the model's own. `coin` is 0 or 1, by the sample's seed.
    """
    words, choose = transformers.AutoTokenizer.from_pretrained(tiny()), reads.choose

    @cache
    def written(prompt, coin):
        characters = words(list(write(words.decode(prompt), coin)), add_special_tokens=False).input_ids
        return [*(ids[0] for ids in characters), words.eos_token_id]

    def next_token(draw):
        return written(tuple(draw.prompt), draw.seed[0] % 2)[: len(draw.answer) + 1][-1]

    def scripted(logits, draws):
        if not words.decode(draws[0].prompt[-12:]).endswith("assistant\n"):  # the start-up check
            return choose(logits, draws)
        tokens = torch.tensor(list(map(next_token, draws)))
        return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]

    monkeypatch.setattr(reads, "choose", scripted)


def call(name, **arguments):
    """As the template chatml writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

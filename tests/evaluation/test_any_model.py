"""Models and adapters that are no run, several samples, and schemas, through the commands."""

import io
import json
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.display import printable
from ltune.loading.networks import load_network
from ltune.loading.pretrained import open_model
from ltune.model.loading.quantized import QUANTIZED
from tests.evaluation.test_reasoning import template_options
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.runs import slow, sums

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
SHORT = ("--prompt", "Hello", "--max_new_tokens", 6)


def answer_of(model, folder):
    words = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Hello"}]
    ids = words.apply_chat_template(chat, add_generation_prompt=True) if words.chat_template else words("Hello")
    ids = torch.tensor([ids["input_ids"]])
    answer = model.generate(input_ids=ids, max_new_tokens=6)[0, ids.shape[1] :]
    return printable(words.decode(answer[answer != words.eos_token_id])) + "\n"


@pytest.fixture
def adapter(work):
    """As another trainer leaves it: with its own shape, and no tokenizer."""
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), config)
    model.save_pretrained("theirs")
    return model


@pytest.mark.parametrize(
    "kind", ["llama", "base", "mixtral", *slow("mamba2", "falcon_h1", "qwen3_5_text", "gemma3", "gpt2")]
)
def test_a_model_folder_answers_as_in_transformers(work, kind):
    folder = tiny(chat=False) if kind == "base" else tiny(kind) if kind in ("llama", "mixtral") else shrunk(kind)
    assert work.ltune("generate", folder, *SHORT) == answer_of(AutoModelForCausalLM.from_pretrained(folder), folder)


def test_a_hub_id_answers_too(work, hub, monkeypatch):
    hub.add_folder("them/tiny", tiny())
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    expected = answer_of(AutoModelForCausalLM.from_pretrained(tiny()), tiny())
    assert work.ltune("chat", "them/tiny", "--max_new_tokens", 6) == expected


def test_an_adapter_answers_as_in_peft_and_has_a_base(work, adapter):
    base = answer_of(AutoModelForCausalLM.from_pretrained(tiny()), tiny())
    assert work.ltune("generate", "theirs", *SHORT) == answer_of(adapter, tiny()) != base
    assert work.ltune("generate", "theirs", *SHORT, "--base") == base


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_it_is_unquantized_unless_asked(quantization):
    network = load_network(open_model(str(tiny()), quantization))
    assert any(isinstance(layer, QUANTIZED) for layer in network.modules()) == bool(quantization)


def test_an_adapter_and_a_model_are_evaluated(work, adapter):
    flags, before = ("--data", work.write("a.jsonl", sums(3)), "--max_new_tokens", 2), set(Path().rglob("*"))
    both, alone = (json.loads(work.ltune("evaluate", name, *flags, "--json")) for name in ("theirs", tiny()))
    assert alone["base"] is None
    assert both["base"]["loss"] == pytest.approx(alone["tuned"]["loss"]) != both["tuned"]["loss"]
    text = work.ltune("evaluate", tiny(), *flags)
    assert text.startswith("3 examples, perhaps trained on")
    assert len(Path(text.rpartition("Predictions")[2].strip()).read_text().splitlines()) == 3
    assert set(Path().rglob("*")) == before


def test_a_model_without_a_template_is_evaluated_and_constrained(work):
    folder, flags = tiny(chat=False), ("--schema", json.dumps(SCHEMA), "--max_new_tokens", 200)
    rows = work.write("a.jsonl", [{"prompt": f"Q{n}", "response": '{"n": 1}'} for n in range(3)])
    assert json.loads(work.ltune("evaluate", folder, "--data", rows, "--json", *flags))["tuned"]["json_valid"] == 1
    assert "can write any byte" in work.refused("evaluate", tiny(sentencepiece=True), "--data", rows, *flags)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("generate", "runs/gone", *SHORT), "runs/gone is not a run folder, and as a model on the Hub"),
        (("generate", tiny, *SHORT, "--base"), "--base is for a run or an adapter"),
        (("generate", tiny, *SHORT, "--n", 2), "set --temperature"),
        (("generate", tiny, *SHORT, "--schema", "gone.json"), "--schema: cannot read gone.json"),
        (("generate", tiny, *SHORT, "--schema", '{"type": "text"}'), "--schema: The schema cannot be enforced"),
        (("evaluate", tiny), "Give rows with --data"),
        (("evaluate", tiny, "--checkpoint", 1), "--checkpoint is for a run"),
    ],
)
def test_mistakes_are_named_before_weights_load(work, monkeypatch, arguments, words):
    monkeypatch.delattr("ltune.model.network.Network.load")
    assert words in work.refused(*(tiny() if argument is tiny else argument for argument in arguments))


def test_n_samples_of_a_row_do_not_depend_on_the_file(work):
    def samples(rows, n):
        flags = ("--n", n, "--temperature", 1, "--seed", 0, "--max_new_tokens", 5, "--output", "out.jsonl")
        work.ltune("generate", tiny(), "--input", work.write("a.jsonl", rows), *flags)
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    six, two = samples(sums(2), 3), samples(sums(2)[1:], 2)
    assert [(row["line"], row["sample"]) for row in six] == [(line, n) for line in (1, 2) for n in range(3)]
    assert len({row["response"] for row in six}) == 6
    assert [row["response"] for row in two] == [row["response"] for row in six[3:5]]
    for key in ("log_prob", "loss"):
        assert [row[key] for row in two] == pytest.approx([row[key] for row in six[3:5]], rel=1e-5)
    assert len(work.ltune("generate", tiny(), *SHORT, "--n", 2, "--temperature", 1).splitlines()) == 2


def test_a_schema_is_followed_after_reasoning_and_its_scores_are_kept_apart(work):
    answer = {"role": "assistant", "reasoning_content": "Hm.", "content": '{"n": 1}'}
    work.write("train.jsonl", [{"messages": [{"role": "user", "content": f"Q{n}"}, answer]} for n in range(10)])
    options = {"data.val_size": 2, "model.quantization": None, "model.lora": None, "optimizer.lr": 0.01}
    run = work.fit(template_options("qwen3") | options | {"trainer.max_steps": 14, "trainer.max_epochs": -1})
    other = SCHEMA | {"properties": {"n": {"const": "one"}}}
    schema = work.write("schema.json", json.dumps(other))
    reasoning, _, content = work.ltune("generate", run, "--prompt", "Q1", "--schema", schema).partition("</think>")
    assert ("Hm" in reasoning, json.loads(content)) == (True, {"n": "one"})

    flags = ("evaluate", run, "--json", "--no_base", "--max_new_tokens", 80)
    free, bound = (json.loads(work.ltune(*flags, *more)) for more in ((), ("--schema", schema)))
    assert [[scores["tuned"][key] for key in ("json_valid", "json_equal")] for scores in (free, bound)] == [
        [1, 1],
        [1, 0],
    ]
    assert json.loads((run / "evaluation.json").read_text()) == free
    assert len(list((run / "evaluations").glob("*/evaluation.json"))) == 2

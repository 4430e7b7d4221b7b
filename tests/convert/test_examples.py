"""Every example that Axolotl and LLaMA-Factory ship converts and passes `ltune inspect`, or is refused for its cause.

LTUNE_RECIPES names a folder that holds their unpacked source distributions, or their checkouts.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from ltune.config.files import dump_yaml
from ltune.errors import UserError
from tests.support.models import tiny
from tests.support.recipes import inspect
from tests.support.runs import chat, jsonl

pytestmark = pytest.mark.slow

ROOT = Path(os.environ.get("LTUNE_RECIPES", os.devnull))
EXAMPLES = sorted(ROOT.glob("*/examples/**/*.y*ml"))
CAUSES = {
    "not a training recipe": "Accelerate's launcher|do not tell which trainer|only chats, predicts or exports",
    "images or sound": "converts text only",
    "another task": r"predict its next token|(rl|stage): \w+ has no counterpart",
    "another kind of tuning": r"finetuning_type: \w+ has no counterpart",
    "another method": "that ltune does not have|which ltune does not have",
    "other trained tokens": "other tokens would be trained",
    "files to download": "hf download",
    "the v1 trainer": "v1 trainer",
    "broken there too": "tokens must be a list|dataset_info.json has no dataset",
}


def row(entry, rl, number):
    """What Axolotl expects of a row of this dataset."""
    question, answer, worse = f"What is {number} plus 7?", f"It is {number + 7}.", "Hello"
    kind = entry.get("type", "pretrain")
    if isinstance(kind, dict):
        fields = {"instruction": question, "output": answer} | ({"input": "Hello"} if "field_input" in kind else {})
        return {kind.get(f"field_{name}", name): text for name, text in fields.items()}
    if rl == "kto":
        return {"prompt": question, "completion": answer, "label": number % 2 > 0}
    if rl and kind != "chat_template.default":
        return {"prompt": question} | {
            side: chat(question, text)["messages"] for side, text in (("chosen", answer), ("rejected", worse))
        }
    if rl:
        sides = {"chosen": answer, "rejected": worse}
        return {entry.get("field_messages", "messages"): chat(question)["messages"]} | {
            entry.get(f"field_{side}", side): {"role": "assistant", "content": text} for side, text in sides.items()
        }
    if kind == "chat_template":
        names = entry.get("message_property_mappings", {})
        role, content = (entry.get(f"message_field_{name}", names.get(name, name)) for name in ("role", "content"))
        turns = [{role: "user", content: question}, {role: "assistant", content: answer}]
        return {entry.get("field_messages", "messages"): turns}
    if kind in ("pretrain", "completion"):
        return {entry.get("field", entry.get("text_column", "text")): f"{question} {answer}"}
    return {"instruction": question, "input": "Hello" * (number % 2), "output": answer}


def put_datasets(work, hub, recipe):
    """A stand-in for each of Axolotl's, with its subsets and splits. LLaMA-Factory ships all but one of its own."""
    files = {("llamafactory/alpaca_zh", "main"): {(None, "train"): jsonl([row({"type": "alpaca"}, None, 0)] * 200)}}
    for option, usual in (("datasets", "train"), ("pretraining_dataset", "train"), ("test_datasets", "test")):
        entries = recipe.get(option) or []
        for entry in [{"path": entries}] if isinstance(entries, str) else entries:
            rows = jsonl(row(entry, recipe.get("rl"), number) for number in range(200))
            if Path(entry["path"]).suffix in (".json", ".jsonl"):
                work.write(entry["path"].lstrip("/"), rows)
                continue
            split = entry.get("split", usual).partition("[")[0]
            files.setdefault((entry["path"], entry.get("revision", "main")), {})[entry.get("name"), split] = rows
    for (path, revision), tables in files.items():
        configs = [
            {
                "config_name": subset or "default",
                "data_files": [{"split": split, "path": f"{s}-{split}.jsonl"} for s, split in tables if s == subset],
            }
            for subset in {subset for subset, _ in tables}
        ]
        contents = {f"{subset}-{split}.jsonl": rows.encode() for (subset, split), rows in tables.items()}
        contents["README.md"] = f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode()
        for branch in {"main", revision}:
            hub.add(path, contents, branch)


def put_model(config):
    """The tiny one takes its place, so layers that only the real one has cannot be asked for."""
    model = config["model"]
    model["name_or_path"] = str(tiny(max_position_embeddings=2**20))
    for name in ("revision", "config_name_or_path"):
        model.pop(name, None)
    config.get("tokenizer", {}).pop("name_or_path", None)
    targets = (model["lora"] or {}).get("target_modules") if "lora" in model else None
    names = [targets] if isinstance(targets, str) else targets or []
    if not all(re.fullmatch(r"([qkvo]|gate|up|down)_proj|all-linear|lm_head|embed_tokens", name) for name in names):
        model["lora"]["target_modules"] = "all-linear"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_real_example(work, hub, path, record_property):
    if "<your-hf-dataset-id>" in (text := path.read_text(encoding="utf-8")):
        path = Path(work.write("filled.yaml", text.replace("<your-hf-dataset-id>", "team/mine")))
    with suppress(KeyError, TypeError):  # a recipe for another task has other datasets, and is refused
        put_datasets(work, hub, yaml.safe_load(path.read_bytes()))
    try:
        config = yaml.safe_load(work.ltune("convert", path))
    except UserError as error:
        causes = [cause for cause, words in CAUSES.items() if re.search(words, str(error))]
        assert causes, error
        record_property("refused", causes[0])
        return
    put_model(config)
    work.write("converted.yaml", dump_yaml(config))
    figures = inspect(work)
    assert figures["steps"] > 0
    assert figures["trained_tokens"] > 0

"""`ltune init` and the presets."""

import io
import json
import re
from pathlib import Path

import pytest
import yaml

from ltune.config.presets import presets
from ltune.run.config_file import read_config
from tests.support.models import tiny
from tests.support.runs import column, labelled, pairs, saved_config, sums

CONFIGS = Path(__file__).parents[2] / "configs"
ARCHITECTURES = {"llama2": "llama", "tinyllama": "llama", "llama3.2": "llama", "smollm2": "llama", "zephyr": "mistral"}
SMALL = [
    "--output_dir",
    "run",
    "--trainer.max_steps",
    2,
    "--trainer.accelerator",
    "cpu",
    "--data.global_batch_size",
    2,
    "--data.cutoff_len",
    256,
]


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_listed_and_parses(work, name):
    assert f"  {name} " in work.ltune("init", "--list")
    work.ltune("init", name)
    with pytest.raises(SystemExit, match="0"):
        work.ltune("fit", "--config", f"{name}.yaml", "--print_config")
    assert read_config(f"{name}.yaml").model.name_or_path
    assert len(list(CONFIGS.rglob(f"{name}.yaml"))) == 1


@pytest.mark.parametrize("name", [*(p.name for p in presets().values() if p.group == "models"), "zephyr"])
def test_each_familys_preset_trains_a_tiny_model_of_its_architecture(work, name):
    work.ltune("init", name)
    model = tiny(ARCHITECTURES.get(name, name), chat=name in ("qwen3", "llama3.2", "smollm2"))
    data = ["--data.train", "train.jsonl", "--data.val", "train.jsonl", "--data.val_size", 0]
    work.ltune("fit", "--config", f"{name}.yaml", "--model.name_or_path", model, *data, *SMALL)
    assert column(work.path / "run", "step") == [1, 2]


def test_the_dpo_preset_brings_its_first_stage_and_continues_from_it(work):
    commands = [line.split()[1:] for line in work.ltune("init", "zephyr-dpo").splitlines() if " fit " in line]
    assert len(commands) == 2
    for command, rows in zip(commands, ("train.jsonl", work.write("pairs.jsonl", pairs(4))), strict=True):
        data = ["--data.train", rows, "--data.val", rows]
        work.ltune(*command, "--model.name_or_path", tiny("mistral", chat=False), *data, *SMALL[2:])
    assert column(work.path / "runs/zephyr-7b-dpo-qlora", "train/loss")[0] == pytest.approx(0.693147)


def test_a_family_takes_an_objective(work):
    rows = work.write("pairs.jsonl", pairs(4))
    assert "--objective" in work.refused("init", "smollm2", "--data", rows)
    work.ltune("init", "smollm2", "--data", rows, "--objective", "dpo")
    assert read_config("smollm2.yaml").optimizer.lr == "auto"
    work.ltune("fit", "--config", "smollm2.yaml", "--model.name_or_path", tiny(), *SMALL)
    assert saved_config(work.path / "run")["optimizer.lr"] == 5e-6
    assert column(work.path / "run", "train/loss")[0] == pytest.approx(0.693147)


@pytest.mark.parametrize(("preset", "objective"), [("zephyr", "orpo"), ("llama2vec", "kto"), ("phi", "llama2vec")])
def test_another_objective_leaves_behind_what_the_preset_chose_for_its_own(work, preset, objective):
    rows = {"orpo": pairs(8), "kto": labelled(8), "llama2vec": (CONFIGS / "data/llama2vec_sample.jsonl").read_text()}
    work.ltune("init", preset, "--data", work.write("rows.jsonl", rows[objective]), "--objective", objective)
    config = read_config(f"{preset}.yaml")
    assert (config.objective, config.optimizer.lr, config.data.val_size) == (
        objective,
        "auto",
        {"llama2vec": 3}.get(objective, 2),
    )
    work.ltune("inspect", "--config", f"{preset}.yaml", "--model.name_or_path", tiny(), *SMALL)


@pytest.mark.parametrize(
    ("rows", "answer", "held_out", "batch", "epochs"),
    [
        (1, "billing", 0, 4, 16),
        (280, "#", 56, 4, 16),
        (1000, "billing", 200, 4, 8),
        (6000, "billing", 300, 16, 5),
        (280, "The Mill has # rooms.", 56, 4, 3),
        (6000, "The Mill has # rooms.", 300, 16, 1),
    ],
)
def test_a_file_gets_its_own_sizes(work, rows, answer, held_out, batch, epochs):
    table = [row | {"response": answer.replace("#", str(n))} for n, row in enumerate(sums(rows))]
    work.ltune("init", "smollm2", "--data", work.write("rows.jsonl", table))
    values = yaml.safe_load(Path("smollm2.yaml").read_text())
    assert (values["data"]["val_size"], values["data"]["global_batch_size"]) == (held_out, batch)
    assert values["trainer"]["max_epochs"] == epochs
    if answer == "#":
        assert "Updates: about 896" in work.stderr
        shown = work.ltune("inspect", "--config", "smollm2.yaml", "--model.name_or_path", tiny())
        assert re.search(r"Steps in all +896", shown)


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (lambda n: [{"content": f"The card is {('lost', 'stolen')[n % 2]}."}], "exact answers"),
        (lambda n: [{"content": ("账单问题", "物流问题")[n % 2]}], "exact answers"),
        (lambda n: [{"content": json.dumps({"name": "The Mill", "area": "city centre", "rooms": n})}], "exact answers"),
        (lambda n: [{"content": json.dumps({"reply": f'A "pub" with {n} rooms. ' * 5})}], "free text"),
        (lambda n: [{"content": f"磨坊有{n}个房间。"}], "free text"),
        (lambda n: [{"content": "billing" if n < 220 else f"The Mill has {n} rooms."}], "free text"),
        (lambda n: [{"content": f"The Mill has {n} rooms."}, {"content": "Bye!"}], "free text"),
        (lambda n: [{"reasoning_content": f"I count {n} rooms.", "content": "7"}], "free text"),
    ],
)
def test_the_kind_of_answer_is_judged_from_all_that_is_trained(work, answers, kind):
    def chat(n):
        turns = (({"role": "user", "content": f"Say {n}"}, {"role": "assistant"} | answer) for answer in answers(n))
        return {"messages": [message for turn in turns for message in turn]}

    work.ltune("init", "smollm2", "--data", work.write("rows.jsonl", list(map(chat, range(280)))))
    assert f"Epochs: {16 if kind == 'exact answers' else 3}, for {kind}." in work.stderr


def test_a_presets_own_objective_changes_nothing(work):
    work.ltune("init", "zephyr-dpo", "--objective", "dpo")
    assert yaml.safe_load(Path("zephyr-dpo.yaml").read_text()) == presets()["zephyr-dpo"].values


@pytest.mark.parametrize("name", ["quickstart", "llama2vec", "pretrain"])
def test_a_jobs_preset_brings_its_files(work, name):
    work.ltune("init", name, "--output", "deep/job.yaml")
    text = work.write("a.txt", "Hello there!\n")
    flags = (
        ["--tokenizer.name_or_path", tiny(), "--data.train", text]
        if name == "pretrain"
        else ["--model.name_or_path", tiny()]
    )
    work.ltune("fit", "--config", "deep/job.yaml", *flags, *SMALL)
    assert column(work.path / "run", "step") == [1, 2]
    assert str(work.path / "deep/data") in str(saved_config(work.path / "run"))
    assert "exists" in work.refused("init", name, "--output", "deep/job.yaml")


def test_flags_choose_version_data_and_hardware(work):
    output = work.ltune("init", "gemma", "--version", "7b", "--data", "ultrachat", "--hardware", "fsdp")
    values = yaml.safe_load(Path("gemma.yaml").read_text())
    assert (values["model"]["name_or_path"], values["data"]["val"]["split"], values["trainer"]["strategy"]) == (
        "google/gemma-7b",
        "test_sft",
        "fsdp",
    )
    assert "val_size" not in values["data"]
    assert "ltune fit --config gemma.yaml" in output
    assert "It has: google/gemma-2b" in work.refused("init", "gemma", "--version", "9b")
    work.ltune("init", "llama2", "--version", "7b")
    assert read_config("llama2.yaml").model.name_or_path == "meta-llama/Llama-2-7b-hf"


def test_in_a_terminal_it_asks_and_without_one_it_never_waits(work, monkeypatch):
    assert "Name a preset" in work.refused("init")
    work.write("a.csv", "text,label\nhello,greeting\n")
    terminal = io.StringIO("99\nphi\n2\nabsent.csv\na.csv\ntext\nlabel\n\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    work.ltune("init")
    config = read_config("phi.yaml")
    assert (config.model.name_or_path, config.data.train, config.data.columns) == (
        "microsoft/phi-1_5",
        "a.csv",
        {"prompt": "text", "response": "label"},
    )
    assert "# The base model's Hub id or folder." in Path("phi.yaml").read_text()


def test_bad_rows_are_reported_and_what_is_written_runs(work):
    work.write("a.csv", "Title,Body (text),team\nA,B,x\nC,D,\nE,F,y\nG,H,x\n")
    work.ltune("init", "smollm2", "--data", "a.csv", "--columns", r"prompt={Title}\n{Body (text)}", "response=team")
    assert "1 of its 4 rows are bad" in work.stderr
    assert "a.csv:3: empty response" in work.stderr
    work.ltune("fit", "--config", "smollm2.yaml", "--model.name_or_path", tiny(), "--data.on_error", "skip", *SMALL)
    assert "2 kept + 1 held out + 1 dropped (empty response: 1)" in work.stderr


@pytest.mark.parametrize("path", ["Q3: tickets.jsonl", "~draft.jsonl", "configs/data/mine.jsonl", "deita/a.jsonl"])
def test_a_path_that_exists_is_a_path(work, path):
    work.write(path, sums(3))
    data = path.removesuffix("/a.jsonl")  # a folder with the name of a preset
    work.ltune("init", "smollm2", "--data", data)
    assert yaml.safe_load(Path("smollm2.yaml").read_text())["data"]["train"] == data


def test_data_takes_the_source_that_an_error_suggests(work):
    work.write("a.csv", ("prompt,response\n" + "".join(f"Café {n},oui\n" for n in range(10))).encode("cp1252"))
    suggested = re.search(r"\{path: .*?\}", work.refused("init", "smollm2", "--data", "a.csv"))[0]
    work.ltune("init", "smollm2", "--data", suggested)
    data = yaml.safe_load(Path("smollm2.yaml").read_text())["data"]
    assert (data["train"], data["val_size"]) == ({"path": "a.csv", "encoding": "cp1252"}, 2)
    named = "{path: a.csv, columns: {text: prompt}}"
    assert "Remove --columns" in work.refused("init", "smollm2", "--data", named, "--columns", "text=response")

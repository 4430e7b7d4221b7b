"""The form for a new run, against the config that it stands for and the commands behind it."""

import os
import re

import pytest
import yaml

from ltune.config.files import parse_config, read_yaml, with_absolute_paths
from ltune.config.presets import presets
from ltune.config.schema import keys
from ltune.config.trainer import trainer_keys
from ltune.run.config_file import read_config
from ltune.web.ui.forms.configs import values_of
from tests.support.models import tiny
from tests.support.pages import HUB_TOKEN, filled_in, text_of, typed
from tests.support.runs import pairs, slow, sums

USUAL = ("quickstart", "zephyr-dpo", "fsdp")


def as_yaml(pages, fields):
    return yaml.safe_load(pages.submit("/new/yaml", fields).text)


def test_every_key_has_one_field_and_its_help(pages):
    page = pages.get("/new").text
    names, text = re.findall(r'<(?:input|select|textarea) id="[^"]*" name="([^"]+)"', page), text_of(page)
    assert len(names) == len(set(names))
    reworded = {"model.quantization.type": "model.quantization", "data.columns": "data.columns.prompt"}
    assert {reworded.get(key.name, key.name) for key in keys() if not key.section} | {*trainer_keys()} <= {*names}
    others = page.partition('id="everything"')[2]
    assert all(
        " ".join(key.help.split()) in text for key in keys() if f'name="{key.name}"' in others and not key.section
    )


@pytest.mark.parametrize("name", [*USUAL, *slow(*sorted(presets().keys() - USUAL))])
def test_a_preset_comes_back_from_the_form_unchanged(pages, work, name):
    values = as_yaml(pages, filled_in(pages.get("/new", params={"preset": name}).text))
    work.ltune("init", name)
    written = read_yaml(f"{name}.yaml")
    assert parse_config(values) == parse_config(written)
    defaults = {"devices": "auto", "gradient_clip_val": 1.0, "strategy": "auto", "accelerator": "auto"}
    assert defaults | values.get("trainer", {}) == defaults | written.get("trainer", {})


def test_an_earlier_run_fills_the_form_with_what_differs_from_the_defaults(pages, work):
    prompt = 'no\n\n  "quoted": <b>{x}</b> # 1e3'
    options = {"data.system_prompt": prompt, "model.lora": {"r": 4, "target_modules": ["q_proj"]}}
    run = work.fit(options | {"model.quantization": None, "trainer.max_steps": 1})
    fields = filled_in(pages.get("/new", params={"path": "run"}).text)
    assert (fields["data.train"], fields["output_dir"], fields["optimizer.schedule"]) == ("train.jsonl", "", "")
    values = as_yaml(pages, {name: text.replace("\n", "\r\n") for name, text in fields.items()})
    ours, theirs = with_absolute_paths(parse_config(values)), read_config(run / "config.yaml")
    assert (ours.model.lora, ours.model.quantization) == (theirs.model.lora, None)
    assert (ours.data.system_prompt, ours.data.train, ours.optimizer.lr) == (prompt, theirs.data.train, 0.01)
    assert values["trainer"] == {"accelerator": "cpu", "logger": False, "max_steps": 1}


@pytest.mark.parametrize("text", ["no", "1e3", "007", "a: b", "2024-01-05", "[x", "# c"])
def test_text_stays_text(pages, text):
    values = as_yaml(pages, typed({"data.system_prompt": text, "model.revision": text}))
    config = parse_config(values)
    assert (config.data.system_prompt, config.model.revision) == (text, text)


@pytest.mark.parametrize(
    ("field", "text", "words"),
    [
        ("model.name_or_path", " ", "Choose a model"),
        ("data.train", "", "Upload a file"),
        ("data.train", "absent.csv", "absent.csv"),
        ("data.train", "{path: train.jsonl, fracton: 1}", "fraction"),
        ("data.val", "absent.csv", "absent.csv"),
        ("optimizer.lr", "0,001", "optimizer.lr"),
        ("optimizer.lr", "-1", "from 0 up"),
        ("optimizer.lr", "2e4", "Did you mean 2e-4?"),
        ("optimizer.betas", "[0.9", "not valid YAML"),
        ("data.global_batch_size", "1.5", "data.global_batch_size"),
        ("data.val_size", "5%", "data.val_size"),
        ("model.lora.r", "0", "model.lora.r"),
        ("model.lora.r", "eight", "model.lora.r"),
        ("model.lora.target_modules", "[nothing]", "nothing"),
        ("trainer.max_epochs", "two", "max_epochs must be a whole number, not two."),
        ("objective", "dpi", "dpo"),
        ("output_dir", "train.jsonl", "is taken"),
        ("output_dir", "a/b/c/d/e", "too deep"),
        ("export.readme", f"My token is {HUB_TOKEN}", "HF_TOKEN"),
    ],
)
def test_an_error_belongs_to_its_field(pages, field, text, words):
    errors = pages.errors("/new/preview", typed({field: text}))
    assert list(errors) == [field], errors
    assert words in errors[field]
    assert HUB_TOKEN not in errors[field]


def test_a_setting_of_a_section_that_is_off_is_refused(pages):
    assert list(pages.errors("/new/yaml", typed({"model.lora": "none", "model.lora.r": "4"}))) == ["model.lora.r"]
    assert values_of({"model.lora": "none", "model.quantization": "int8"}, os.path.exists) == {
        "model": {"lora": None, "quantization": {"type": "int8"}}
    }


def test_the_preview_is_what_inspect_says(pages, work):
    work.write(
        "train.jsonl", [*sums(9), {"prompt": "Hello " * 99, "response": "a"}, sums(1)[0] | {"response": "a b " * 99}]
    )
    figures = work.inspect({"data.cutoff_len": 64, "trainer.max_epochs": 3})
    assert (figures["kept"], figures["truncated"], figures["steps"]) == (10, 1, 9)
    markup = pages.submit("/new/preview", typed({"data.cutoff_len": "64", "trainer.max_epochs": "3"})).json()["html"]
    assert "Rows 10 Dropped 1 Cut 1 Steps 9" in text_of(markup)
    assert "Dropped train.jsonl:10" in text_of(markup)
    assert "<mark>It is 7.&lt;|im_end|&gt;</mark>" in markup
    assert "What is 0" not in "".join(re.findall("<mark>(.*?)</mark>", markup, re.DOTALL))
    markup = pages.submit("/new/preview", typed({"data.train_on": "all"})).json()["html"]
    assert "What is 0" in "".join(re.findall("<mark>(.*?)</mark>", markup, re.DOTALL))


def test_preferences_show_both_sides(pages, work):
    work.write("train.jsonl", pairs(6))
    assert re.search("line 1, chosen .* line 1, rejected", pages.panel("preview", {"objective": "dpo"}))


def test_rows_show_as_a_spreadsheet_saved_them_and_columns_are_asked_for(pages, work):
    lines = ["text;team", *(f"Caf\xe9 {n}, please;{'ab'[n % 2]}" for n in range(30))]
    work.write("t.csv", "\r\n".join(lines).encode("utf-8-sig"))
    fields = typed({"data.train": "t.csv"})
    answer = pages.submit("/new/rows", fields | {"optimizer.lr": "wrong"}).json()
    assert answer["columns"] == ["text", "team"]
    assert text_of(answer["html"]).startswith("Line text team 2 Café 0, please a 3")
    assert list(pages.errors("/new/preview", fields)) == ["data.columns"]
    assert list(pages.errors("/new/preview", fields | {"data.columns.prompt": "text"})) == ["data.columns"]
    assert "Rows 30" in pages.panel(
        "preview", fields | {"data.columns.prompt": "text", "data.columns.response": "team"}
    )


def test_a_model_comes_with_its_memory_or_with_a_warning(pages, hub):
    assert re.match(r"[\d.]+ .iB of [\d.]+ .iB free RAM", pages.panel("model", {"data.train": ""}))
    hub.add_folder("team/gated", tiny(), gated=True)
    assert "This model is gated" in pages.panel("model", {"model.name_or_path": "team/gated"})
    answer = pages.submit("/new/model", typed({"model.name_or_path": "team/absent"})).json()
    assert "team/absent" in answer["errors"]["model.name_or_path"]
    assert "gated" not in answer["html"]


def test_an_upload_never_replaces_another_file(pages, work):
    def upload(name, content):
        return pages.put("/files", params={"name": name}, content=content).json()

    names = [upload(name, content)["name"] for name, content in [("a.csv", "1"), ("a.csv", "1"), ("a.csv", "2")]]
    assert names == ["data/a.csv", "data/a.csv", "data/a-2.csv"]
    assert [(work.path / name).read_text() for name in names] == ["1", "1", "2"]
    assert upload("../../[b].csv", "1") == {"name": "data/_b_.csv"}
    assert "is not a data file" in upload("mine.py", "1")["errors"][""]
    assert "is empty" in upload("c.csv", "")["errors"][""]
    assert not list(work.path.glob(".upload-*"))


@pytest.mark.parametrize("name", ["Q3: tickets.csv", "[2024] tickets.csv", "{a}.csv", "'old' #1.csv"])
def test_a_file_that_exists_is_a_file_whatever_yaml_would_make_of_its_name(pages, work, name):
    work.write(name, text := "prompt,response\nHello,there\n")
    uploaded = pages.put("/files", params={"name": name}, content=text).json()["name"]
    for path in (name, uploaded):
        assert "Hello there" in pages.panel("rows", {"data.train": path})
        assert "Rows 1" in pages.panel("preview", {"data.train": path})
        assert parse_config(as_yaml(pages, typed({"data.train": path}))).data.sources("train")[0].path == path


def test_a_file_that_is_not_utf8_waits_for_the_choice_of_its_encoding(pages, work):
    (work.path / "a.csv").write_bytes(b"prompt,response\n" + "Привет,Да\n".encode("cp1251"))
    for panel in ("rows", "preview"):
        errors = pages.errors(f"/new/{panel}", typed({"data.train": "a.csv"}))
        assert "a.csv:2 is not UTF-8. Choose its encoding" in errors["data.train.encoding"]
    chosen = {"data.train": "a.csv", "data.train.encoding": "cp1251"}
    assert '<option value="cp1251"' in pages.get("/new").text
    assert "Привет" in pages.panel("rows", chosen)
    assert as_yaml(pages, typed(chosen))["data"]["train"] == {"path": "a.csv", "encoding": "cp1251"}
    assert list(pages.errors("/new/yaml", typed(chosen | {"data.train": "[a.csv, train.jsonl]"}))) == [
        "data.train.encoding"
    ]

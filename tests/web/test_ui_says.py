"""In Chromium: the form says what will run, and its errors are in its own terms, in view and current."""

import re

import openpyxl
import pytest
import yaml
from playwright.sync_api import expect

from ltune.config.files import parse_config, with_absolute_paths
from ltune.run.config_file import read_config
from tests.support.browser import IN_CHROMIUM, click, error, field, fill, start, upload
from tests.support.models import tiny
from tests.support.retrieval import queries
from tests.support.rollouts import teacher
from tests.support.runs import jsonl, pairs, sums

pytestmark = IN_CHROMIUM


@pytest.fixture
def form(visit, page, monkeypatch):
    """Opens it on the tiny model."""
    monkeypatch.setattr("ltune.web.ui.forms.origins.BLANK", {"model.name_or_path": str(tiny())})
    visit("/new")
    return page


def downloaded(page):
    with page.expect_download() as download:
        click(page, "Download YAML")
    return yaml.safe_load(download.value.path().read_text())


@pytest.mark.slow
def test_a_new_run_from_an_old_one_differs_only_in_what_was_changed(work, stored, visit, page):
    values = yaml.safe_load((stored / "config.yaml").read_text())
    values["data"]["columns"] = {"prompt": "Ticket: {prompt}\nCategory:\n", "response": "response"}
    values["optimizer"]["weight_decay"] = 0.25
    work.write("run/config.yaml", yaml.safe_dump(values))
    visit("/run", path="run")
    click(page, "New run from this", "link")
    expect(field(page, "data.columns.prompt")).to_have_value('"Ticket: {prompt}\\nCategory:\\n"')
    for control in page.locator("#new [name]:not([type=radio], [name=factor])").all():
        assert not control.input_value() or control.is_visible(), control.get_attribute("name")
    fill(page, {"model.lora.r": 3, "output_dir": "run"})
    expect(error(page, "output_dir")).to_contain_text("is taken")
    fill(page, {"output_dir": "next"})
    new = downloaded(page)
    assert new["model"]["lora"]["r"] == 3
    new["model"]["lora"]["r"], new["model"]["quantization"], new["output_dir"] = 2, {"experts": True}, "run"
    assert with_absolute_paths(parse_config(new)) == read_config(stored / "config.yaml")


def test_what_the_user_has_picks_the_objective_and_its_columns(work, form):
    work.write("pairs.jsonl", pairs(6))
    fill(form, {"data.train": "pairs.jsonl"})
    field(form, "data.train").blur()
    expect(error(form, "kind")).to_contain_text("choose “Preferences” under “What you have”")
    expect(field(form, "data.columns.chosen")).to_be_hidden()
    form.get_by_label("Preferences").check()
    expect(field(form, "data.columns.rejected")).to_be_visible()
    expect(field(form, "data.columns.text")).to_be_hidden()
    expect(form.locator("#preview pre.against mark").first).to_contain_text("Hello")
    good, bad = (form.locator(f"#preview pre{which} mark").first for which in (":not(.against)", ".against"))
    assert len({mark.evaluate("mark => getComputedStyle(mark).backgroundColor") for mark in (good, bad)}) == 2
    expect(form.locator("#preview")).not_to_contain_text("learns to write")
    fill(form, {"objective.beta": 0.3})
    assert downloaded(form)["objective"] == {"name": "dpo", "beta": 0.3}

    fill(form, {"data.train": "train.jsonl"})
    form.get_by_role("radio", name="Rewards").check()
    fill(form, {"objective.rewards": "final_number", "objective.samples": "many"})
    expect(error(form, "objective.samples")).to_contain_text("many")
    fill(form, {"objective.samples": 4})
    assert downloaded(form)["objective"] == {"name": "grpo", "rewards": "final_number", "samples": 4}

    form.get_by_label("A teacher").check()
    fill(form, {"objective.teacher": teacher()})
    assert downloaded(form)["objective"] == {"name": "distill", "teacher": teacher()}
    fill(form, {"objective": "{name: orpo}", "objective.teacher": ""})
    expect(form.get_by_label("Preferences")).to_be_checked()


def test_queries_lead_to_their_kind_and_are_previewed_as_what_they_are(work, form):
    work.write("queries.jsonl", queries(negatives=12))
    fill(form, {"data.train": "queries.jsonl"})
    field(form, "data.train").blur()
    expect(error(form, "kind")).to_contain_text("Choose “Retrieval pairs” under “What you have”")
    expect(form.locator("#mine")).to_be_hidden()
    form.get_by_role("radio", name="Retrieval pairs").check()
    expect(form.locator("[data-role]:visible")).to_have_count(3)
    expect(field(form, "data.system_prompt")).to_be_hidden()
    fill(form, {"objective.instruction": "Find:"})
    expect(form.locator("#preview pre").first).to_contain_text("Find: What of tides?")
    expect(form.locator("#preview .badge")).to_have_text(["Query", "Positive", "Negative"] * 3)
    expect(form.locator("#preview .place").nth(2)).to_contain_text("1 of 12")
    expect(form.locator("#preview pre.neutral mark")).to_have_count(9)
    expect(form.locator("#preview")).not_to_contain_text(re.compile("learns to (write|prefer)"))
    fill(form, {"objective.temperature": 0})
    expect(error(form, "objective.temperature")).to_contain_text("must be above 0")
    form.get_by_label("Find a setting").fill("negatives")
    expect(form.locator("#above")).to_contain_text("objective.negatives")


@pytest.mark.slow
def test_a_presets_validation_rows_do_not_silently_stay_with_other_data(work, hub, visit, page):
    hub.add_folder("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())
    visit("/new", preset="quickstart")
    expect(field(page, "data.val")).to_be_visible()
    upload(page, "data.train", work.write(".downloads/mine.jsonl", sums(30)))
    click(page, "Hold out rows of the new data instead")
    data = downloaded(page)["data"]
    assert (data["train"], data.get("val"), data["val_size"]) == ("data/mine.jsonl", None, 0.05)


def test_nothing_starts_or_downloads_until_the_check_has_passed(work, form, submitted):
    work.write("rows.jsonl", jsonl(sums(4)) + '{"prompt": \n')
    asked = []
    form.on("request", lambda request: asked.append(request.url))
    fill(form, {"data.train": "rows.jsonl"})
    for name in ("Start training", "Download YAML", "Colab notebook"):  # the first comes before any preview
        click(form, name)
        expect(form.locator("button[aria-busy]")).to_have_count(0)
        expect(error(form, "data.train")).to_contain_text(re.compile("rows.jsonl:5.*set “Bad rows” to skip", re.S))
    assert not [url for url in asked if url.endswith(("/start", "/yaml", "/notebook"))]
    expect(error(form, "data.train")).to_be_in_viewport()

    upload(form, "data.val", work.write(".downloads/notes.py", "a"))
    expect(error(form, "data.val")).to_contain_text("is not a data file")
    work.write("rows.jsonl", sums(4))  # as an editor would
    expect(form.locator("#preview")).to_contain_text("Steps")
    expect(error(form, "data.train")).to_be_hidden()
    expect(error(form, "data.val")).to_contain_text("is not a data file")

    form.get_by_label("Find a setting").fill("warmup ratio")
    fill(form, {"optimizer.warmup_ratio": 7})
    expect(error(form, "optimizer.warmup_ratio")).to_be_visible()
    form.get_by_label("Find a setting").fill("dora")
    expect(error(form, "optimizer.warmup_ratio")).to_be_visible()
    fill(form, {"optimizer.warmup_ratio": "", "output_dir": "mine"})
    start(form, "Start training")
    assert submitted == [["fit", "--config", "mine/config.yaml"]]


@pytest.mark.slow
def test_a_workbook_has_its_sheets_to_choose_from(work, form):
    book = openpyxl.Workbook()
    for sheet, answer in ((book.active, "first"), (book.create_sheet("2024 "), "second")):
        sheet.append(["prompt", "response"])
        sheet.append(["Hello", answer])
    book.save(work.write(".downloads/book, final.xlsx", ""))
    upload(form, "data.train", work.path / ".downloads/book, final.xlsx")
    expect(error(form, "data.train.sheet")).to_contain_text("Choose one under “Sheet”")
    field(form, "data.train.sheet").select_option(index=2)
    expect(form.locator("#rows")).to_contain_text("second")
    assert downloaded(form)["data"]["train"] == {"path": "data/book, final.xlsx", "sheet": "2024 "}

"""Images, from the form to the results and the chat."""

import json
import shutil

import pyarrow
import pytest
from playwright.sync_api import expect
from pyarrow import parquet

from ltune.web.ui.chat import Chat
from tests.support.browser import IN_CHROMIUM, choose, click, field, fill, start, upload
from tests.support.pages import Pages, typed
from tests.support.vision import data_url, png, seeing, write_photos

pytestmark = IN_CHROMIUM


def assert_drawn(images):
    images.first.hover()  # which scrolls to it, also if a later preview replaces it
    expect(images.first).to_have_js_property("naturalWidth", 40)


@pytest.mark.slow
def test_images_are_chosen_previewed_scored_and_sent(work, hub, visit, page, submitted, monkeypatch):
    hub.add_folder("HuggingFaceTB/SmolVLM-256M-Instruct", seeing())
    write_photos(work)
    work.write("photos.csv", "file,name\n" + "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in (0, 1, 3, 4)))
    visit("/new")
    page.get_by_role("radio", name="Images").check()
    expect(field(page, "model.name_or_path")).to_have_value("HuggingFaceTB/SmolVLM-256M-Instruct")
    fill(page, {"data.train": "photos.csv", "data.val_size": 1, "trainer.max_steps": 1, "output_dir": "run"})
    field(page, "data.columns.image").select_option("file")
    field(page, "data.columns.response").select_option("name")
    assert_drawn(page.locator("#preview img"))
    start(page, "Start training")
    work.ltune(*submitted.pop(), "--trainer.logger", "false")
    work.ltune("evaluate", "run", "--no_base", "--max_new_tokens", 2)
    visit("/run", path="run")
    assert_drawn(page.locator("#trained img"))
    visit("/run/results", path="run", which="all")
    assert_drawn(page.locator("#rows img"))

    asked = []
    monkeypatch.setattr(Chat, "load", lambda *_, **__: 0)
    monkeypatch.setattr(Chat, "answer", lambda _, __, request: asked.append(request) or iter([b"data: [DONE]\n\n"]))
    click(page, "Chat", "link")
    choose(page.get_by_role("button", name="Add an image"), work.path / "0.png")
    assert_drawn(page.locator("#attached img"))
    click(page, "Send")
    assert_drawn(page.locator(".asked img"))
    expect(page.locator(".said .waiting")).to_have_count(0)
    assert asked[0]["messages"][0]["content"] == [{"type": "image_url", "image_url": {"url": data_url(0)}}]


@pytest.mark.slow
def test_images_that_rows_hold_are_shown_and_the_run_is_deleted_whole(work, visit, page, pages):
    def rows(image):
        return [{"image": image(n), "prompt": "Hello", "response": "ab"[n % 2]} for n in range(4)]

    work.write("train.jsonl", rows(data_url))
    parquet.write_table(pyarrow.Table.from_pylist(rows(lambda n: {"bytes": png(n + 4)})), "other.parquet")
    options = {"model.name_or_path": str(seeing()), "data.val_size": 1, "data.cache_dir": "cache"}
    run = work.fit(options | {"data.image_options": {"do_image_splitting": False}, "export.merge": True})
    for flags, count in (((), 1), (("--data", "other.parquet"), 4)):
        work.ltune("evaluate", "run", "--no_base", "--max_new_tokens", 2, *flags)
        visit("/run/results", path="run", which="all")
        expect(page.locator("#rows img")).to_have_count(count)
        assert_drawn(page.locator("#rows img"))
    page.close()
    held = next(work.path.glob("cache/*/images/*"))
    (held.parent / ("0" * 32)).write_bytes(png(9))
    for digest in ("0" * 32, f"../images/{held.name}"):
        assert pages.get("/run/picture", params={"path": "run", "digest": digest}).status_code == 400
    shutil.rmtree("cache")
    assert "/run/picture" not in pages.get("/run/results", params={"path": "run", "which": "all"}).text
    pages.submit("/run/delete", path="run")
    assert not run.exists()


@pytest.mark.slow
def test_a_comparison_shows_the_images_that_its_rows_hold(work, visit, page):
    work.write("train.jsonl", [{"image": data_url(n), "prompt": "Hello", "response": "ab"[n % 2]} for n in range(4)])
    options = {"model.name_or_path": str(seeing()), "data.val_size": 1, "data.cache_dir": "cache"}
    work.ltune("evaluate", work.fit(options), "--no_base", "--max_new_tokens", 2)
    shutil.copytree("run", "other")
    for path in (work.path / "other").rglob("predictions.jsonl"):
        row = json.loads(path.read_text())
        work.write(path, [row | {"tuned_scores": {name: not own for name, own in row["tuned_scores"].items()}}])
    visit("/compare", path=["run", "other"])
    assert_drawn(page.locator(".disagreement img"))


def test_a_folder_of_photos_is_uploaded_as_it_is_or_as_a_zip(work, visit, page, monkeypatch):
    files = {"poire/1.png": png(1), "pêche/2.png": png(2)}
    for name, content in (files | {"notes.md": "Mine", ".DS_Store": "a"}).items():
        work.write(f".downloads/fruit/{name}", content)
    monkeypatch.setattr("ltune.web.ui.forms.origins.BLANK", {"model.name_or_path": str(seeing())})
    visit("/new")
    choose(page.get_by_role("button", name="Upload a folder").first, work.path / ".downloads/fruit")
    expect(field(page, "data.train")).to_have_value("data/fruit")
    expect(page.locator("[data-left-out]").first).to_have_text("Left out, since ltune reads no such files: notes.md.")
    expect(page.locator("#rows")).to_contain_text("pêche/2.png")
    upload(page, "data.val", shutil.make_archive(".downloads/fruit", "zip", ".downloads", "fruit"))
    expect(field(page, "data.val")).to_have_value("data/fruit-2")
    for folder in (work.path / "data").iterdir():
        assert {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")} == files


def test_an_image_outside_the_folder_is_not_shown(work, monkeypatch):
    for name in ("out.png", "home/in.png"):
        work.write(name, png(0))
    images = ("in.png", "../out.png", data_url(1))
    work.write("home/train.jsonl", [{"image": image, "prompt": "Hello", "response": "a"} for image in images])
    pages = Pages(work.path / "home", monkeypatch)
    monkeypatch.chdir("home")
    assert pages.submit("/new/preview", typed({"model.name_or_path": str(seeing())})).json()["html"].count("<img") == 2
    assert "<an image>" in pages.panel("rows")
    assert pages.get("/files/picture", params={"name": "in.png"}).headers["content-type"] == "image/jpeg"
    assert "is outside" in pages.get("/files/picture", params={"name": "../out.png"}).text

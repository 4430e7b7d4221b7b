"""A retriever, from the form to its results, a search and its export."""

import io
import json
import re
import shutil
import zipfile

import pytest
from playwright.sync_api import expect

import ltune
from ltune.run.config_file import read_config
from ltune.web.ui.workspace import Workspace
from tests.model.test_llama2vec import ROWS
from tests.support.browser import IN_CHROMIUM, MARKUP, choose, click, error, field, fill, start, upload
from tests.support.models import tiny
from tests.support.pages import text_of, typed, until
from tests.support.retrieval import contrastive, passage, write_beir
from tests.support.runs import column

pytestmark = IN_CHROMIUM
CONTRASTIVE = {"objective": "contrastive"}


@pytest.fixture
def form(visit, page, monkeypatch):
    monkeypatch.setattr("ltune.web.ui.forms.origins.BLANK", {"model.name_or_path": str(tiny())})
    visit("/new")
    return page


def posting(page, route):
    """Ends once the server has taken the form."""
    return page.expect_response(lambda own: own.request.method == "POST" and own.url.endswith(f"{route}?path=run"))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_rows_that_could_be_queries_say_so_under_any_other_kind(work, pages):
    work.write("a.jsonl", [{"query": "Tides?", "passage": passage(0)}] * 2)
    cases = [("a.jsonl", "next_token"), ("a.jsonl", "dpo"), ("a.jsonl", "kto"), (write_beir(work), "next_token")]
    for name, objective in cases:
        (message,) = pages.errors("/new/preview", typed({"data.train": name, "objective": objective})).values()
        assert message.endswith("choose “Retrieval pairs” under “What you have”.")
    work.write("b.jsonl", [{"left": "Tides?", "right": passage(0)}] * 2)
    assert "Retrieval" not in pages.errors("/new/preview", typed({"data.train": "b.jsonl"}))["data.columns"]


def test_a_beir_folder_is_one_source(work, pages):
    fields = CONTRASTIVE | {"data.train": write_beir(work)}
    assert "What of bread?" in pages.panel("rows", fields)
    assert {name for name in Workspace(work.path).data_files() if not name.endswith(".jsonl")} == {"beir"}
    notebook = pages.submit("/new/notebook", typed(fields)).text
    assert set(re.findall(r"'beir/([^']+)'", notebook)) == {
        *("corpus-0.jsonl", "corpus-1.jsonl", "queries.jsonl", "qrels/train.tsv")
    }
    assert "The model learns to write" not in notebook


def test_hard_negatives_are_those_of_the_command(work, pages):
    work.write("a.csv", "title,body\n" + "".join(f"Hello {n},{passage(n)}\n" for n in range(4)))
    fields = CONTRASTIVE | {"data.train": "a.csv", "data.columns.query": "title", "data.columns.positive": "body"}
    answer = pages.submit("/new/mine", typed(fields)).json()
    work.ltune("mine", "{path: a.csv, columns: {query: title, positive: body}}", "--output", "theirs.jsonl")
    rows = lines(work.path / "data/a-mined.jsonl")
    assert rows == lines(work.path / "theirs.jsonl")
    each = f"{sum(len(row['neg']) for row in rows) / 4:.1f} hard negatives"
    assert answer["note"] == f"data/a-mined.jsonl has 4 rows, with {each} each."
    assert each in pages.panel("preview", fields | {"data.train": answer["train"]})
    assert "neg as Negative. Those below are only" in pages.panel("rows", fields | {"data.train": answer["train"]})
    work.write("b.csv", "title,body\nmoon,the tide\nsteel,a moon\n")
    assert "For 1 of them, none" in pages.submit("/new/mine", typed(fields | {"data.train": "b.csv"})).json()["note"]
    assert "one source" in pages.errors("/new/mine", typed(fields | {"data.train": "[a.csv, a.csv]"}))["data.train"]


def test_mining_tells_what_it_has_left_out_or_not_found_and_adds_nothing_to_its_source(work, pages):
    rows = [{"query": f"Hello {n}", "passage": passage(n)} for n in range(4)]
    work.write("data/a.jsonl", [*rows, {"query": "Hello"}])
    answer = pages.submit("/new/mine", typed(CONTRASTIVE | {"data.train": "data", "data.on_error": "skip"})).json()
    assert re.fullmatch(r"uploads/data-mined.jsonl has 4 rows, .* Left out: .*: 1\.", answer["note"])
    work.write("b.jsonl", [row | {"query": f"Unheard {n}"} for n, row in enumerate(rows)])
    assert "found no further" in pages.errors("/new/mine", typed(CONTRASTIVE | {"data.train": "b.jsonl"}))["data.train"]
    assert not list(work.path.rglob("b-mined*"))


@pytest.mark.slow
def test_start_takes_the_data_that_was_asked_for_last(work, form, submitted):
    """A request is held back until a later step is done."""

    def holding(pattern, action):
        held = []
        form.route(pattern, lambda route: held.append(route), times=1)
        action()
        until(lambda: form.wait_for_timeout(10) or held)
        return held[0]

    rows = [{"query": f"Hello {n}", "passage": passage(n)} for n in range(4)]
    wrong, right = (work.write(f".downloads/{name}.jsonl", rows) for name in ("wrong", "right"))
    form.get_by_role("radio", name="Retrieval pairs").check()
    fill(form, {"output_dir": "run"})
    slow = holding("**/files?name=wrong*", lambda: upload(form, "data.train", wrong))
    upload(form, "data.train", right)
    expect(field(form, "data.train")).to_have_value("data/right.jsonl")
    slow.continue_()
    mining = holding("**/new/mine", lambda: click(form, "Find hard negatives"))
    click(form, "Start training")
    mining.continue_()
    form.wait_for_url(re.compile(r"/run\?path="))
    assert read_config("run/config.yaml").data.train == "data/right-mined.jsonl"


@pytest.mark.slow
def test_a_retriever_is_trained_scored_tried_exported_and_deleted(work, form, visit, submitted, jobs):
    page, run = form, work.path / "run"
    (work.path / ".downloads").mkdir()
    work.write("beir/corpus-2.jsonl", [{"_id": "d10", "text": "No bread here."}])  # for BM25 to find
    folder = shutil.move(write_beir(work), work.path / ".downloads")
    page.get_by_role("radio", name="Retrieval pairs").check()
    upload(page, "data.val", shutil.make_archive(".downloads/beir", "zip", ".downloads", "beir"))
    expect(field(page, "data.val")).to_have_value("data/beir")
    choose(page.get_by_role("button", name="Upload a folder").first, folder)
    expect(field(page, "data.train")).to_have_value("data/beir-2")
    expect(page.locator("#rows")).to_contain_text("What of bread?")
    expect(error(page, "data.val")).to_contain_text("It has: test, train")
    fill(page, {"data.val": "{path: data/beir, split: test}", "objective.instruction": "Find:", "output_dir": "run"})
    click(page, "Find hard negatives")
    expect(field(page, "data.train")).to_have_value("data/beir-2-mined.jsonl")
    expect(page.locator("#mined")).to_contain_text("has 4 rows")
    start(page, "Start training")
    work.ltune(*submitted.pop(), "--trainer.logger", "false")

    score = f"{column(run, 'val/ndcg_at_10')[-1]:.4f}"
    visit("/")
    expect(page.locator("#run-run")).to_contain_text(f"{score}nDCG@10")
    visit("/run", path="run")
    expect(page.locator("#figures")).to_contain_text(f"Validation nDCG@10{score}")
    expect(page.locator(".tabs a")).to_have_text(["Progress", "Results", "Search", "Export"])
    click(page, "Train longer", "link")
    expect(page.locator("[name^='objective.']")).to_have_count(2)  # another instruction would be other data

    work.ltune("evaluate", "run", "--no_base")
    visit("/run/results", path="run")
    expect(page.locator("#evaluate :is([name=judge], [name=shots], [name=max_new_tokens])")).to_have_count(0)
    page.get_by_text("More options").click()
    fill(page, {"data": "data/beir", "data.split": "test", "dimensions": 8})
    with posting(page, "/run/evaluate"):
        click(page, "Evaluate")
    work.ltune(*submitted.pop())
    visit("/run/results", path="run")
    expect(page.locator("#evaluation")).to_contain_text(re.compile(r"BM25.*nDCG@10.*The first 8 dimensions", re.S))
    expect(page.locator("#kept li", has=page.locator("[aria-current]"))).to_contain_text("8 dimensions")
    (rows,) = (own for own in map(lines, run.glob("evaluations/*/predictions.jsonl")) if "base" in own[0])
    ranks = sorted((row["tuned_rank"] for row in rows), reverse=True)
    expect(page.locator("#rows [data-name=Tuned]")).to_have_text(list(map(str, ranks)))
    for row in rows:
        shown = page.locator("#rows tbody", has_text=row["prompt"])
        expect(shown.locator("[data-name=BM25]")).to_have_text(str(row["bm25_rank"] or "\N{EN DASH}"))
        found = int(row["tuned_ranking"][row["tuned_rank"] - 1][1:])
        expect(shown.locator("[data-name=Relevant]")).to_contain_text(passage(found))

    visit("/run/chat", path="run")
    click(page, "Rank them")
    expect(error(page, "query")).to_have_text("Write a query.")
    texts = [passage(0), MARKUP, passage(1)]
    fill(page, {"query": "Why fog?", "passages": "\n\n".join(texts)})
    page.reload()
    click(page, "Rank them")
    cosines = (ltune.embed(ltune.Run(run), texts) @ ltune.embed(ltune.Run(run), ["Why fog?"], "query")[0]).tolist()
    expect(page.locator("#ranking tbody tr")).to_have_count(3)
    passages, similarities = (page.locator(f"#ranking td:nth-child({n})").all_inner_texts() for n in (2, 3))
    shown = dict(zip(passages, map(float, similarities), strict=True))
    assert shown == pytest.approx(dict(zip(texts, cosines, strict=True)), abs=5e-3)  # in bfloat16, if the CPU has it
    assert list(shown.values()) == sorted(shown.values(), reverse=True)

    click(page, "Export", "link")
    expect(page.locator("#export")).not_to_contain_text("GGUF")
    with posting(page, "/run/export"):
        click(page, "Export")
    work.ltune(*submitted.pop())
    visit("/run/rename", path="run")
    fill(page, {"name": "finder"})
    start(page, "Rename")
    click(page, "Export", "link")
    expect(page.get_by_role("link", name="sentence_transformers.zip")).to_be_visible()
    click(page, "Delete", "link")
    click(page, "Delete")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    assert not (work.path / "finder").exists()


@pytest.mark.slow
def test_two_retrievers_are_compared(work, visit, page):
    options = contrastive(write_beir(work)) | {"data.val": {"path": "beir", "split": "test"}}
    work.ltune("evaluate", work.fit(options, name="a"), "--no_base")
    other = {"objective": {"name": "contrastive", "suffix": " Hello", "instruction": "All about"}}
    work.ltune("evaluate", work.fit(options | other, name="b"), "--no_base", "--against", "a")
    differing = [
        row for row in lines(work.path / "b/predictions.jsonl") if row["tuned_correct"] != row["against_1_correct"]
    ]
    assert differing
    visit("/compare", path=["a", "b"])
    expect(page.locator("[data-load]")).to_contain_text("nDCG@10")
    expect(page.locator(".disagreement")).to_contain_text([row["prompt"] for row in differing])
    expect(page.locator(".disagreement mark")).to_have_count(0)
    visit("/run/results", path="b", which="right")
    expect(page.locator("#rows .rank")).to_have_text(["Tuned", "BM25", "a"])


@pytest.mark.slow
def test_a_llama2vec_run_is_scored_on_queries_exported_and_deleted_whole(work, pages, submitted):
    run = work.fit({"objective": "llama2vec", "data.train": work.write("a.jsonl", ROWS)})
    assert "Chat Search Export" in pages.read("/run", path="run")
    assert "Judge" not in pages.read("/run/results", path="run")
    work.write("a.csv", "title,body\n" + "".join(f"Hello {n},{passage(n)}\n" for n in range(4)))
    asked = {"data": "a.csv", "data.query": "title", "data.positive": "body", "dimensions": "8", "no_base": "on"}
    pages.submit("/run/evaluate", asked, path="run")
    work.ltune(*submitted.pop())
    assert re.search("The first 8 dimensions.*Queries, worst first", pages.read("/run/results", path="run"))
    pages.submit("/run/export", {"format": "sentence_transformers"}, path="run")
    work.ltune(*submitted.pop())
    content = pages.get("/run/download", params={"path": "run", "file": "sentence_transformers"}).content
    assert "sentence_transformers/query/config.json" in zipfile.ZipFile(io.BytesIO(content)).namelist()
    work.write("run/sentence_transformers/query/notes.txt", "Mine")
    pages.submit("/run/delete", path="run")
    assert [path.name for path in run.rglob("*") if path.is_file()] == ["notes.txt"]


def test_other_runs_have_neither_a_search_nor_its_export(stored, pages):
    assert "sentence" not in text_of(pages.get("/run/export", params={"path": "run"}).text)
    assert "Choose a format" in pages.errors("/run/export", {"format": "sentence_transformers"}, path="run")[""]
    assert "not trained to give embeddings" in pages.errors("/run/search", {"query": "a"}, path="run")[""]

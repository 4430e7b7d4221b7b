"""In Chromium: evaluating, and reading what has come of a run."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import sacrebleu
from playwright.sync_api import expect

from ltune.run.evaluations import rows_digest
from ltune.run.folder import RunFolder
from ltune.run.rollouts import append_rollouts
from ltune.run.status import Process, Status, write_status
from ltune.web.ui.chat import Chat
from tests.support.browser import IN_CHROMIUM, MARKUP, click, error, field, fill
from tests.support.endpoints import endpoint
from tests.support.pages import until
from tests.support.runs import chat, jsonl, slow, sums

pytestmark = IN_CHROMIUM


def answered(run, rows):
    """Puts these in the place of the run's own predictions."""
    scores = json.loads((run / "evaluation.json").read_text()) | {"answered": len(rows), "rows": rows_digest(rows)}
    (run / "evaluation.json").write_text(json.dumps(scores))
    (run / "predictions.jsonl").write_text(jsonl(rows))


def prediction(line, reference, answer):
    scores = {"tuned_correct": answer == reference, "tuned_scores": {"exact_match": answer == reference}}
    texts = {"prompt": f"Q{line}", "reference": reference, "tuned": answer, "base": "", "base_correct": False}
    return {"source": "a.csv", "line": line, "tuned_stopped": True, **texts, **scores}


@pytest.mark.slow
def test_baselines_and_a_judge_are_asked_for_and_a_wrong_row_shows_whole(work, stored, visit, page, submitted):
    work.write("chats.jsonl", [chat(f"First {MARKUP}", "Hello there", "And then?", "It is", system="Be brief.")])
    work.write("theirs.txt", "It is\n")
    visit("/run/results", path="run")
    for title in ("Baselines", "A judge"):
        page.locator("summary", has_text=title).click()
    with endpoint(lambda _: "Fair.\nVerdict: 4") as (judge, _):
        fill(page, {"data": "chats.jsonl", "shots": 1, "against": "theirs.txt\n../out.txt", "judge": judge})
        work.write("../out.txt", "a")
        click(page, "Evaluate")
        expect(error(page, "against")).to_contain_text("is outside")
        expect(error(page, "rubric")).to_contain_text("The judge needs one")
        fill(page, {"against": "theirs.txt", "rubric": "- Is it short?"})
        expect(page.locator("#would-run")).to_contain_text(f"--against theirs.txt --judge {judge} '--rubric=- Is")
        with page.expect_response(re.compile("/run/evaluate[^&]*$")):
            click(page, "Evaluate")
        work.ltune(*submitted.pop())
    page.reload()
    expect(page.locator("#evaluation")).to_contain_text(
        re.compile("prompted.*theirs.*Judge's grade.*Tuned minus", re.S)
    )
    expect(page.locator("#rows td[data-name=Tuned]")).to_contain_text("Judge: 4 of 5")
    page.get_by_text("The whole conversation").click()
    expect(page.locator(".turns dd")).to_contain_text(["Be brief.", f"First {MARKUP}", "Hello there", "And then?"])
    click(page, "held out of", "link")
    expect(page.locator("#rows")).to_contain_text("plus 7")


@pytest.mark.slow
def test_free_text_shows_its_bleu_and_chrf(work, stored, visit, page):
    references = [f"Hello there, it is {n} and no more" for n in range(12)]
    answers = [text.replace("no", "some" if n % 3 else "no") for n, text in enumerate(references)]
    work.write("prose.jsonl", [{"prompt": f"Hello {n}", "response": text} for n, text in enumerate(references)])
    theirs = work.write("theirs.txt", "\n".join(answers))
    work.ltune("evaluate", "run", "--data", "prose.jsonl", "--no_base", "--max_new_tokens", 4, "--against", theirs)
    visit("/run/results", path="run")
    for title, score in (("BLEU", sacrebleu.corpus_bleu), ("chrF", sacrebleu.corpus_chrf)):
        row = page.locator("#evaluation tr", has_text=title).first
        expect(row).to_contain_text(f"{score(answers, [references]).score:.1f}% (")


def test_a_failed_evaluation_shows_beside_its_button_in_the_pages_terms(work, stored, visit, page):
    work.write("bad.jsonl", jsonl(sums(2)) + "{\n")
    work.write("other.csv", "a,b\n1,2\n")
    page.set_viewport_size({"width": 360, "height": 700})
    visit("/run/results", path="run")
    for name, words in (("bad.jsonl", "Fix them in the file"), ("other.csv", "More options"), ("no.csv", "“Rows”")):
        message = work.refused("evaluate", "run", "--data", name)
        write_status(RunFolder(stored), Status("evaluate", "failed", Process.of(), error=message))
        page.reload()
        page.get_by_role("button", name="Evaluate").evaluate("button => button.scrollIntoView({block: 'center'})")
        expect(page.locator("#failure")).to_contain_text(words)
        expect(page.locator("#failure")).not_to_contain_text(re.compile(r"--|data\.(val|columns)"))
        expect(page.locator("#failure")).to_be_in_viewport()
    expect(page.locator("#evaluation")).to_contain_text("These are earlier scores. The last evaluation failed.")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_the_filter_is_that_of_the_rows_after_back_and_a_format_offers_its_own_types(stored, visit, page):
    answered(stored, [prediction(1, "a", "a"), prediction(2, "a", "b")])
    visit("/run/results", path="run")
    page.get_by_label("Which rows").select_option("right")
    click(page, "Filter")
    expect(page.locator("#rows td[data-name=Prompt]")).to_have_text("Q1")
    page.go_back()
    expect(page.locator("#rows td[data-name=Prompt]")).to_have_text("Q2")
    expect(page.get_by_label("Which rows")).to_have_value("wrong")

    click(page, "Export", "link")
    field(page, "format").select_option("gguf")
    field(page, "gguf_type").select_option("q4_k_m")
    field(page, "format").select_option("gguf_adapter")
    expect(page.locator("#gguf_type option:not([hidden])")).to_have_text(["f16", "bf16", "q8_0"])
    expect(page.locator("#would-run")).to_contain_text("--format gguf_adapter --gguf_type f16")


@pytest.mark.slow
def test_a_comparison_has_every_differing_row_whole_with_the_difference_marked(work, stored, visit, page):
    long = f"{MARKUP} and so on, " * 30
    for run, end in ((stored, "red"), (shutil.copytree(stored, work.path / "other"), "blue")):
        answered(run, [prediction(line, f"{long}red", long + end) for line in range(30)])
    visit("/compare", path=["run", "other"])
    expect(page.locator(".disagreement")).to_have_count(25)
    click(page, "Next", "link")
    expect(page.locator(".disagreement")).to_have_count(5)
    expect(page.locator(".disagreement").last.locator("mark")).to_have_text(["red", "blue"])
    expect(page.locator(".is-wrong").last).to_have_text(f"{long}blue")


@pytest.mark.parametrize("is_chat", [True, *slow(False)])
def test_a_chat_outlasts_a_visit_to_another_tab_and_follows_a_long_answer(stored, visit, page, monkeypatch, is_chat):
    def answer(_chat, _port, request):
        asked.append([message["content"] for message in request["messages"]])
        event = {"choices": [{"delta": {"content": "Line\n" * 20}, "finish_reason": None}]}
        return iter([f"data: {json.dumps(event)}\n\n".encode()] * 4 + [b"data: [DONE]\n\n"])

    asked, folder = [], RunFolder(stored)
    folder.write_record(replace(folder.read_record(), is_chat=is_chat))
    monkeypatch.setattr(Chat, "load", lambda *_, **__: 0)
    monkeypatch.setattr(Chat, "answer", answer)
    visit("/run/chat", path="run")
    for number, text in enumerate((MARKUP, "More"), 1):
        page.get_by_label("Your message").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(".said .waiting")).to_have_count(0)
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
        for tab in ("Progress", "Chat"):
            click(page, tab, "link")
        expect(page.locator(".asked")).to_have_text([MARKUP, "More"][:number])
    assert asked[-1] == ([MARKUP, "Line\n" * 80, "More"] if is_chat else ["More"])
    click(page, "New chat")
    page.reload()
    expect(page.locator("#silent")).to_contain_text("same message" if is_chat else "plain text")


@pytest.mark.slow
def test_the_rollouts_of_any_step_can_be_read(work, stored, visit, page):
    def group(text):
        answers = [{"text": f"{text} {n}", "ended": "stop", "reward": n, "rewards": {"a": n}} for n in (0, 1)]
        return {"source": "a.csv", "line": 1, "prompt": MARKUP, "answers": answers}

    folder = RunFolder(stored)
    folder.config.write_text(folder.config.read_text().replace("objective: next_token", "objective: grpo"))
    append_rollouts(folder.watched, 0, [group("Before")])
    for step in (1, 3, 5):  # as with two updates on each batch
        append_rollouts(folder.rollouts, step, [group(f"At {step}:")] * 2)
    visit("/run", path="run")
    click(page, "Rollouts", "link")
    expect(page.locator("#watched")).to_contain_text("Before 1")
    expect(page.locator("#groups td:last-child")).to_have_text(["At 5: 1", "At 5: 0"] * 2)
    page.get_by_label("Step").fill("4")
    click(page, "Show")
    expect(page.locator("#groups h2")).to_have_text("Sampled for step 3")


def test_a_page_takes_no_input_before_its_script_has_run(stored, visit, page):
    held = []
    visit("/run", path="run")
    page.route("**/chat.js", lambda route: held.append(route))
    with page.expect_request("**/chat.js"):
        page.get_by_role("link", name="Chat", exact=True).click()
    expect(field(page, "message")).to_be_attached()
    expect(field(page, "message")).to_be_hidden()
    until(lambda: page.title() and held)[0].continue_()  # Playwright calls a handler only while it is being asked
    expect(field(page, "message")).to_be_visible()

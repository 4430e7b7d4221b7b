"""BLEU, chrF and ROUGE-L, several references for a prompt, and files of another shape than the run's."""

import csv
import io
import json
import re

import numpy as np
import pytest
import sacrebleu
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.scores.intervals import Statistics
from ltune.scores.overlap import corpus_statistics
from tests.evaluation.test_scores import answer_with, predictions
from tests.support.models import tiny
from tests.support.runs import Workspace, column, sums

REFERENCES = {
    "pub": ["The Mill is a cheap pub by the river.", "By the river is The Mill, a pub with low prices."],
    "inn": ["Aromi serves French food in the centre."],
    "bar": ["The Eagle is a bar for families.", "Families are welcome at The Eagle.", "Take children to The Eagle."],
}
ANSWERS = {"pub": "The Mill is a pub by the river.", "inn": "Aromi serves food.", "bar": REFERENCES["bar"][1]}
LISTS = [{"facts": facts, "text": texts} for facts, texts in REFERENCES.items()]
REPEATED = [{"facts": facts, "text": texts[n]} for n in range(3) for facts, texts in REFERENCES.items() if texts[n:]]


def as_csv(rows):
    """As pandas writes a list into a cell."""
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def options(work, answer=lambda row: row["response"]):
    rows = work.write("own.jsonl", [{"facts": row["prompt"], "text": answer(row)} for row in sums(8)])
    return {"data.train": rows, "data.columns": {"prompt": "facts", "response": "text"}, "model.quantization": None}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("free"))
    return work.fit(options(work))


def evaluate(work, run, data, *flags):
    return json.loads(work.ltune("evaluate", run, "--json", "--data", data, *flags))


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", LISTS), ("b.jsonl", REPEATED), ("c.csv", as_csv(LISTS))], ids=lambda v: v[0]
)
def test_several_references_score_as_in_sacrebleu(work, run, monkeypatch, name, content):
    answer_with(monkeypatch, ANSWERS.get)
    results = evaluate(work, run, work.write(name, content), "--no_base")
    assert (results["answered"], results["references"], results["headline"]) == (3, 6, "rouge_l")
    streams = [[texts[n] if texts[n:] else None for texts in REFERENCES.values()] for n in range(3)]
    tuned, answers = results["tuned"], list(ANSWERS.values())
    assert 100 * tuned["bleu"] == pytest.approx(sacrebleu.corpus_bleu(answers, streams).score)
    assert 100 * tuned["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, streams).score)
    assert tuned["rouge_l"] == pytest.approx((2 * 8 / 17 + 2 * 3 / 10 + 1) / 3)
    assert tuned["exact_match_interval"] == pytest.approx([0.0615, 0.7923], abs=1e-4)  # Wilson's, for 1 of 3
    for score in ("bleu", "chrf", "rouge_l"):
        assert tuned[f"{score}_interval"][0] < tuned[score] < tuned[f"{score}_interval"][1]
    assert "json_equal" not in tuned
    assert predictions(run)[2]["tuned_reference"] == ANSWERS["bar"]


def test_lists_and_repeated_rows_have_one_loss_in_training_too(work, run):
    flags = "--no_base", "--max_new_tokens", 1
    listed, repeated = (evaluate(work, run, work.write("a.jsonl", rows), *flags) for rows in (LISTS, REPEATED))
    assert listed["tuned"]["loss"] == pytest.approx(repeated["tuned"]["loss"], rel=1e-5)
    assert listed["rows"] == repeated["rows"]
    again = work.fit(options(work) | {"data.val": work.write("a.jsonl", LISTS)})
    assert column(again, "val/loss")[-1] == pytest.approx(listed["tuned"]["loss"], rel=1e-4)


def test_a_list_far_down_the_file_is_references_too(work, run, monkeypatch):
    answer_with(monkeypatch, lambda _: "b")
    rows = [*[{"facts": "one", "text": "b"}] * 201, {"facts": "two", "text": ["a", "b"]}]
    assert evaluate(work, run, work.write("a.jsonl", rows), "--no_base")["tuned"]["exact_match"] == 1


def test_a_run_that_answers_in_lists_is_scored_on_whole_lists(work, monkeypatch):
    mostly = options(work, lambda row: "none" if row == sums(8)[0] else row["response"].split())
    run = work.fit(mostly | {"trainer.max_steps": 1})
    assert "none" in str(json.loads((run / "run.json").read_text())["sample"])
    answer_with(monkeypatch, lambda facts: json.dumps(REFERENCES[facts]))
    assert evaluate(work, run, work.write("a.jsonl", LISTS), "--no_base")["tuned"]["json_equal"] == 1
    assert evaluate(work, run, "{path: a.jsonl, lists: references}", "--no_base")["references"] == 6


def test_the_paired_bootstrap_covers_the_true_difference_and_pairs_its_rows():
    random, hits = np.random.default_rng(0), 0
    for _ in range(100):
        skill = random.random(12)
        first, second = (Statistics.of_mean(skill + 0.05 * random.standard_normal(12) + gain) for gain in (0, 0.05))
        low, high = second.minus(first).interval()
        hits += low <= 0.05 <= high
        assert high - low < 0.25
    assert 90 <= hits <= 99


def test_the_interval_of_bleu_is_that_of_sacrebleus_own_bootstrap():
    random = np.random.default_rng(0)
    references = [" ".join(map(str, random.integers(50, size=12))) for _ in range(200)]
    answers = [" ".join(word if random.random() < 0.8 else "x" for word in text.split()) for text in references]
    theirs = sacrebleu.BLEU().corpus_score(answers, [references], n_bootstrap=1000)
    low, high = corpus_statistics(tuple(answers), tuple((text,) for text in references))["bleu"].interval()
    assert 100 * (high - low) / 2 == pytest.approx(theirs._ci, rel=0.15)


def test_bleu_counts_characters_where_there_are_no_spaces():
    answer, reference = "今天北京天气很好", "今天北京天气不好"
    expected = sacrebleu.corpus_bleu([answer], [[reference]], tokenize="zh").score
    assert 100 * corpus_statistics((answer,), ((reference,),))["bleu"].value == pytest.approx(expected)


def test_plain_text_shows_what_was_forgotten(work, run):
    texts = ["The user asks and the assistant answers.", "Hello there! What is 12 plus 7?"]
    results = evaluate(work, run, work.write("c4.jsonl", [{"text": text, "id": len(text)} for text in texts]))
    assert "is not shaped like the run's rows" in work.stderr
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), run / "adapter")

    def loss():
        rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
        return np.average([model(ids, labels=ids).loss.item() for ids in rows], weights=[r.numel() - 1 for r in rows])

    assert results["tuned"]["loss"] == pytest.approx(loss(), rel=1e-4)
    with model.disable_adapter():
        assert results["base"]["loss"] == pytest.approx(loss(), rel=1e-4)
    assert re.search(r"Tuned minus +base\nLoss +[+-]\S+ \(", work.ltune("evaluate", run, "--data", "c4.jsonl"))


def test_another_task_is_read_by_its_own_columns_and_gets_no_examples(work, run):
    rows = [{"question": f"Q{n}", "answer": str(n)} for n in range(3)]
    results = evaluate(work, run, work.write("a.jsonl", rows), "--max_new_tokens", 1)
    assert (results["answered"], results["prompted"], results["headline"]) == (3, None, "final_number")
    unknown = work.write("b.jsonl", [{"left": "a", "right": "b"}])
    assert "--data '{path: FILE, columns: {prompt: A, response: B}}'" in work.refused(
        "evaluate", run, "--data", unknown
    )
    named = "{path: b.jsonl, columns: {prompt: left, response: right}}"
    assert evaluate(work, run, named, "--no_base", "--max_new_tokens", 1)["answered"] == 1

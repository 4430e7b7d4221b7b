"""Every shape of a retriever's rows gives the same examples."""

import csv
import io
import re

import pytest

from ltune.config import Source
from ltune.data.retrieval.inputs import read_texts
from ltune.errors import UserError
from ltune.evaluation.retrieval.collection import Collection
from tests.support.retrieval import contrastive, passage, write_beir
from tests.support.runs import chat, trained_text

QUERY, GOOD, BAD = "What of fog?", 'Fog is "low", and wet.', ["Steel is hard.", "It's 19."]


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def said(text):
    return chat(text)["messages"]


def texts(work, options):
    data = work.data(options)
    return [[(data.encoder.side_of(s), trained_text(data, s)) for s in example] for example in data.train_set]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.jsonl", [{"query": QUERY, "pos": [GOOD, ""], "neg": [*BAD, GOOD], "pos_scores": [0.3, 1]}], None),
        ("a.jsonl", [{"anchor": QUERY, "positive": GOOD, "negative_1": BAD[0], "negative_2": BAD[1]}], None),
        (
            "a.jsonl",
            [{"query": QUERY, "positive_passages": [{"title": "Fog", "text": GOOD[4:]}], "negatives": BAD}],
            None,
        ),
        ("a.jsonl", [{"query": QUERY, "pos": GOOD, "neg_1": BAD[0], "hard_negs": BAD[1:]}], None),
        (
            "a.jsonl",
            [chat(QUERY) | {"positive_messages": [said(GOOD)], "negative_messages": list(map(said, BAD))}],
            None,
        ),
        ("a.csv", table(["Question", "Answer", "neg"], [QUERY, GOOD, repr(BAD)]), None),
        ("a.csv", table(["a", "b", "c"], [QUERY, GOOD, '["Steel is hard.", "It\'s 19."]']), "abc"),
    ],
)
def test_shapes(work, name, content, columns):
    named = {"data.columns": dict(zip(("query", "positive", "negative"), columns, strict=True))} if columns else {}
    sides = [("query", f"Find: {QUERY}"), ("positive", GOOD), *(("negative", text) for text in BAD)]
    options = contrastive(work.write(name, content), instruction="Find:", suffix="<|im_end|>") | named
    assert texts(work, options) == [[(side, f"<s>{text}[<|im_end|>]") for side, text in sides]]


def test_a_beir_folder(work):
    first, second, *_ = texts(work, contrastive(write_beir(work)))
    assert [side for side, _ in first] == ["query", "positive", "negative"]
    assert second[1][1] == f"<s>Bread {passage(1)}\nKeywords[:]"
    assert "{path: beir, split: test}" in work.fit_error(contrastive("beir") | {"data.val": "beir"}).replace(
        f"{work.path}/", ""
    )
    assert "objective: contrastive" in work.fit_error({"data.train": "beir"})
    work.write("beir/qrels/train.tsv", "query-id\tcorpus-id\tscore\n0\td0\t1\n1\td77\t1\n")
    assert "train.tsv:3: unknown passage: no passage has the _id d77" in work.fit_error(contrastive("beir"))


def test_grades_as_they_are_published(work):
    options = contrastive(write_beir(work))
    expected = texts(work, options)[:2]
    work.write("beir/corpus-2.jsonl", [{"_id": "empty", "title": "", "text": ""}])
    for form in ("{}\t{}\t{}\r\n", "{} 0 {} {}\n"):
        grades = (0, "d0", 1), (0, "d9", 0), (1, "d1", 1), (1, "d1", 1), (2, "empty", 1)
        work.write("beir/qrels/train.tsv", "".join(form.format(*each) for each in grades))
        assert texts(work, options) == expected
    work.write("beir/qrels/train.tsv", "0 d0 1\n0 d0 0\n1 d1\n")
    assert re.search("train.tsv:2: two scores.*\n.*train.tsv:3: invalid line", work.fit_error(options))


def test_a_passage_in_several_sources_is_searched_once(work):
    rows = work.write("a.jsonl", [{"query": "Tides?", "pos": [passage(0)], "neg": ["New."]}])
    sources = [write_beir(work), {"path": "beir", "split": "test"}, rows]
    collection = Collection.read(work.data(contrastive(sources)).readers("train"))
    assert (len(collection.texts), len(collection.questions)) == (11, 13)
    graded = collection.questions[5].grades
    assert {collection.texts[n]: graded[n] for n in graded} == {f"Bread {passage(1)}": 2, f"Violins {passage(3)}": 1}


def test_the_column_to_embed_fits_the_kind(work):
    config, pairs = work.data().config, Source(work.write("a.csv", table(["question", "answer"], [QUERY, GOOD])))
    assert [read_texts(pairs, kind, config)[0].text for kind in ("query", "passage")] == [QUERY, GOOD]
    with pytest.raises(UserError, match="no one column for a passage"):  # its first text would be lost as the header
        read_texts(Source(work.write("b.csv", "Fog.\nSteel.\n")), "passage", config)


def test_only_the_text_is_cut(work):
    rows = [{"query": "Hello there " * 90, "pos": ["What is " * 99]}]
    data = work.data(
        contrastive(work.write("a.jsonl", rows), pooling="llama2vec", query_cutoff_len=70) | {"data.cutoff_len": 90}
    )
    query, positive = data.train_set[0]
    assert (len(query.ids), len(positive.ids)) == (70, 90)
    assert trained_text(data, query).endswith("words: [<s9><s10><s11><s12><s13><s14><s15><s16>]")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"query": "a", "pos": []}, {}, "a.jsonl:1: no positive passage"),
        ({"query": "a", "pos": "['b' 'c']"}, {}, "Write them as JSON"),
        ({"query": "a", "pos": [12], "neg": [7]}, {}, "pos holds numbers"),
        (chat("a", system="b") | {"positive_messages": [said("c")]}, {}, "several messages"),
        ({"query": "a", "passage": "b", "label": 0}, {}, "would be trained as one that matches"),
        ({"question": "a", "context": "b", "answer": "c"}, {}, "context and answer could each be the passage"),
        ({"prompt": "a", "response": "b"}, {}, "data.columns: {query: question, positive: answer}"),
        ({"anchor": "a", "positive": "b"}, {"objective": "next_token"}, "Set objective: contrastive"),
        ({"query": "a", "pos": "b"}, {"data.packing": True}, "data.packing does not go with"),
        ({"query": "a", "pos": "b"}, {"data.global_batch_size": 1}, "no query has a negative"),
        ({"query": "a", "pos": "b"}, {"objective": {"name": "contrastive", "dimensions": [65]}}, "the model's 64"),
        (
            {"query": "a", "pos": "b"},
            {"objective": {"name": "contrastive", "query_cutoff_len": 2}},
            "query_cutoff_len must be above",
        ),
    ],
)
def test_refusals(work, row, options, message):
    with pytest.raises(UserError) as caught:
        work.inspect(contrastive(work.write("a.jsonl", [row])) | options)
    assert message in str(caught.value)

"""What a user does with a retriever."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import ltune
from ltune.evaluation.retrieval import vectors
from ltune.export.contents import exported_files
from ltune.model.network import Network
from ltune.scores.retrieval import ranking_scores
from tests.support.retrieval import contrastive, passage, queries, write_beir
from tests.support.runs import column, slow
from tests.web.test_serve import serving

TEXTS = ['Fog, "low".', "Hello there " * 200, "Élan"]


@pytest.fixture
def run(work):
    options = {"data.val": {"path": "beir", "split": "test"}, "data.cutoff_len": 64}
    return work.fit(contrastive(write_beir(work), instruction="Find:", query_cutoff_len=40) | options)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_scores_by_hand():
    scores = ranking_scores([5, 1, 7, 2], {1: 1, 2: 2, 3: 1})
    assert scores["ndcg_at_10"] == pytest.approx((1 / math.log2(3) + 2 / math.log2(5)) / (2 + 1 / math.log2(3) + 0.5))
    assert (scores["recall_at_100"], scores["mrr"], scores["hit_at_1"]) == (2 / 3, 0.5, False)


def test_evaluate_and_compare(work, run, monkeypatch):
    monkeypatch.setattr(vectors, "CHUNK", 3)
    results = json.loads(work.ltune("evaluate", run, "--data", "beir", "--json"))
    rows, corpus = (
        lines(run / "predictions.jsonl"),
        [row for n in "01" for row in lines(work.path / f"beir/corpus-{n}.jsonl")],
    )
    passages = ltune.embed(ltune.Run(run), [f"{row['title']} {row['text']}".strip() for row in corpus])
    order = (ltune.embed(ltune.Run(run), [row["prompt"] for row in rows], "query") @ passages.T).argsort(
        descending=True
    )
    assert [row["tuned_ranking"] for row in rows] == [[f"d{n}" for n in own] for own in order.tolist()]
    assert results["tuned"]["ndcg_at_10"] == pytest.approx(column(run, "val/ndcg_at_10")[-1])
    assert (rows[1]["grades"], set(rows[1]["bm25_ranking"])) == ({"d1": 2, "d3": 1}, {"d1", "d8"})
    assert {group["value"]: group["examples"] for group in results["by"]["groups"]} == {
        "trained on": 4,
        "never trained on": 4,
    }
    assert results["differences"]["bm25"]["ndcg_at_10"]["interval"]
    assert "Worst queries" in (run / "report.html").read_text()

    other = work.fit(contrastive("beir"), name="other")
    work.ltune("evaluate", other, "--data", "beir", "--no_base")
    monkeypatch.setattr(Network, "load", None)  # everything is stored
    assert re.search(r"nDCG@10 .*\n(.*\n)*.*Worst queries", work.ltune("evaluate", run, "--against", other))
    compared = json.loads(work.ltune("compare", run, other, "--json"))
    assert compared["scores"]["ndcg_at_10"]["intervals"][1]
    assert {key for key in compared["config"] if "objective" in key} == {
        "objective.instruction",
        "objective.query_cutoff_len",
    }
    assert "nDCG@10" in work.ltune("compare", run, other)
    work.ltune("evaluate", run, "--dimensions", 8)
    assert "dimensions" not in json.loads((run / "evaluation.json").read_text())
    assert "--shots is for answers" in work.refused("evaluate", run, "--shots", 2)
    assert "{query: A, positive: B}" in work.refused("evaluate", run, "--data", "train.jsonl")


def test_validation_searches_the_queries_own_passages_and_so_many_others(work):
    options = contrastive(write_beir(work)) | {"data.val": {"path": "beir", "split": "dev"}, "data.val_score": "mrr"}
    work.write("beir/qrels/dev.tsv", "t1 d1 1\nt3 d3 1\n")
    run = work.fit(options | {"data.val_score_passages": 0})
    assert "val/mrr, from searching 2 passages" in work.stderr
    passages = ltune.embed(ltune.Run(run), [f"Bread {passage(1)}", f"Violins {passage(3)}"])
    found = ltune.embed(ltune.Run(run), ["Why bread and maps?", "Why violins and steel?"], "query") @ passages.T
    assert column(run, "val/mrr")[-1] == sum(1 if best == n else 0.5 for n, best in enumerate(found.argmax(1))) / 2
    work.fit(options | {"data.val_score_passages": 3}, name="wider")
    assert "from searching 5 passages" in work.stderr
    for wrong, words in (
        ({"data.val_score": "exact_match"}, "a retriever has"),
        ({"objective": "next_token", "data.val_score_passages": 3}, "is for objective: contrastive"),
    ):
        assert words in work.refused("fit", "--config", work.config(options | wrong, name="wrong"))


def test_embed_resumes_and_serve_and_the_card_agree(work, run, monkeypatch):
    expected = {kind: ltune.embed(ltune.Run(run), TEXTS, kind) for kind in ("passage", "query")}
    command = "embed", run, "--input", work.write("a.txt", "\n".join(TEXTS)), "--output", "a.npy", "--batch_size", 1
    embed, seen = Network.embed, []

    def interrupted(network, batch):
        seen.append(batch)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return embed(network, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Network, "embed", interrupted)
        with pytest.raises(KeyboardInterrupt):
            work.ltune(*command)
        assert not Path("a.npy").exists()
        work.ltune(*command)
    assert (len(seen), "1 of 3 texts are cut" in work.stderr) == (4, True)
    np.testing.assert_allclose(np.load("a.npy"), expected["passage"], atol=1e-5)
    assert "--overwrite" in work.refused(*command)
    first = json.loads(
        work.ltune("embed", run, "--input", "beir", "--kind", "query", "--dimensions", 8).splitlines()[0]
    )
    assert (first["id"], len(first["embedding"]), np.linalg.norm(first["embedding"])) == ("0", 8, pytest.approx(1))

    with serving([run]) as client, ThreadPoolExecutor() as pool:
        chat = pool.submit(client.completions.create, model="run", prompt="Hello", max_tokens=20)
        for kind, form in (("passage", {}), ("query", {"encoding_format": "float"})):
            found = client.embeddings.create(model="run", input=TEXTS, extra_body={"input_type": kind}, **form)
            np.testing.assert_allclose([each.embedding for each in found.data], expected[kind], atol=1e-5)
        assert chat.result().choices
        for wrong in ({"input": [[1, 2]]}, {"input": ""}, {"input": "a", "dimensions": 65}):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="run", **wrong)

    monkeypatch.chdir(run / "adapter")
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], names := {})
    torch.testing.assert_close(names["embed"](TEXTS[1], *names["QUERY"]), expected["query"][1], atol=1e-5, rtol=0)


def test_mine(work, run):
    rows = [{"anchor": "tides, bread and fog", "positive": passage(n)} for n in (0, 1)]
    more = work.write("more.txt", f"Steel.\nFog over bread and tides.\nFog.\nTides  {passage(0)} \n")
    work.ltune("mine", work.write("a.jsonl", rows), "--corpus", more, "--output", "b.jsonl", "--skip", 1)
    assert lines(Path("b.jsonl")) == [{"query": rows[0]["anchor"], "pos": [passage(0), passage(1)], "neg": ["Fog."]}]
    assert "--overwrite" in work.refused("mine", "beir", "--output", "b.jsonl")
    work.ltune("mine", "beir", "--run", run, "--output", "b.jsonl", "--negatives", 3, "--overwrite")
    assert [len({*row["neg"]} - {*row["pos"]}) for row in lines(Path("b.jsonl"))] == [4, 3, 3, 3]
    assert "which is an input" in work.refused("mine", "b.jsonl", "--output", "b.jsonl")
    assert "give DATA as" in work.refused("mine", "train.jsonl", "--output", "c.jsonl")
    work.write("beir/qrels/train.tsv", "0 d0 0\n")
    assert "no query with a relevant passage" in work.refused("mine", "beir", "--output", "c.jsonl")


@pytest.mark.parametrize(
    ("moon", "near", "far"), [("月亮有多远", "月亮反射阳光", "面包要烤熟"), ("पानी कहाँ", "पानी ठंडा", "रोटी गरम")]
)
def test_bm25_finds_the_words_of_other_scripts_and_mine_counts_rows_without_a_find(work, moon, near, far):
    rows = [{"query": moon, "pos": ["Here."]}, {"query": "Steel", "pos": [near]}, {"query": "Iron", "pos": [far]}]
    work.ltune("mine", work.write("a.jsonl", rows), "--output", "b.jsonl")
    assert [row["neg"] for row in lines(Path("b.jsonl"))] == [[near], [], []]
    assert "2 of 3 rows got no new negative" in work.stderr


@pytest.mark.slow
def test_no_passage_is_called_new_that_an_earlier_run_may_have_seen(work, run):
    options = contrastive(work.write("a.jsonl", queries(10)[8:] + queries(1)))
    other = work.fit(options, name="other")
    later = work.fit(options | {"model.adapter.name_or_path": str(run)}, name="later")
    work.ltune("merge", other, run, "--output", "joined")
    assert "another instruction or suffix" in work.stderr
    found = [json.loads(work.ltune("evaluate", each, "--data", "beir", "--json")) for each in (other, later, "joined")]
    assert ["by" in results for results in found] == [True, False, False]


def test_the_export_tokenizes_and_pools_as_training_did(work, run):
    work.ltune("export", run, "--format", "sentence_transformers")
    folder = run / "sentence_transformers"
    ids = AutoTokenizer.from_pretrained(folder)(TEXTS[1], truncation=True, return_tensors="pt")["input_ids"]
    state = AutoModel.from_pretrained(folder)(ids).last_hidden_state[:, -1]
    torch.testing.assert_close(state / state.norm(), ltune.embed(ltune.Run(run), TEXTS[1:2]), atol=1e-5, rtol=0)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert exported_files(ltune.Run(run), folder).keys() == files
    assert "other vectors" in work.refused("export", run, "--format", "gguf")


@pytest.mark.parametrize("pooling", slow("last_token", "llama2vec"))
def test_sentence_transformers_gives_the_same_vectors(work, pooling):
    library = pytest.importorskip("sentence_transformers")
    options = contrastive(work.write("a.jsonl", queries()), pooling=pooling, instruction="Find:", query_cutoff_len=80)
    work.ltune("export", run := work.fit(options), "--format", "sentence_transformers")
    model = library.SentenceTransformer(str(folder := run / "sentence_transformers"))
    for kind, encode in (("query", model.encode_query), ("passage", model.encode_document), ("passage", model.encode)):
        np.testing.assert_allclose(encode(TEXTS), ltune.embed(ltune.Run(run), TEXTS, kind), atol=1e-5)
    assert len(exported_files(ltune.Run(run), folder)) == sum(path.is_file() for path in folder.rglob("*"))


@pytest.mark.slow
def test_scores_against_pytrec_eval(work, run):
    trec = pytest.importorskip("pytrec_eval")
    work.ltune("evaluate", run)
    rows, names = (
        lines(run / "predictions.jsonl"),
        {"ndcg_cut_10": "ndcg_at_10", "recall_100": "recall_at_100", "recip_rank": "mrr"},
    )
    judge = trec.RelevanceEvaluator(
        {row["prompt"]: row["grades"] for row in rows}, {"ndcg_cut.10", "recall.100", "recip_rank"}
    )
    for model in ("base", "tuned", "bm25"):
        found = judge.evaluate({r["prompt"]: {name: -n for n, name in enumerate(r[f"{model}_ranking"])} for r in rows})
        for row in rows:
            assert found[row["prompt"]] == pytest.approx({k: row[f"{model}_scores"][v] for k, v in names.items()})


@pytest.mark.slow
def test_a_sweep_follows_ndcg(work):
    config = work.config(contrastive(work.write("a.jsonl", queries(10))) | {"data.val_size": 4, "output_dir": "sweep"})
    assert "ndcg_at_10" in work.ltune("sweep", "--config", config, "--over", "data.global_batch_size=2,3") + work.stderr


def test_convert_takes_llaras_fine_tuning(work):
    recipe = (
        "model_name_or_path: a/b\ntrain_data: a.jsonl\ntemperature: 0.01\ntrain_group_size: 16\npassage_max_len: 160\n"
    )
    text = work.ltune("convert", work.write("a.yaml", recipe + "negatives_cross_device: true\nnormalized: true\n"))
    config = ltune.read_config(work.write("b.yaml", text))
    arguments = {"temperature": 0.01, "negatives": 15, "pooling": "llama2vec", "query_cutoff_len": 32}
    assert (config.objective, config.data.cutoff_len) == ({"name": "contrastive", **arguments}, 160)
    assert "Differs in negatives_cross_device" in work.stderr


def test_a_missing_file_is_reported_under_the_argument_that_names_it(work, run, monkeypatch):
    for name, arguments in (
        ("DATA", ["mine", "absent.jsonl", "--output", "b.jsonl"]),
        ("--corpus", ["mine", "beir", "--corpus", "absent.jsonl", "--output", "b.jsonl"]),
        ("--input", ["embed", run, "--input", "absent.jsonl"]),
        ("--input", ["generate", run, "--input", "absent.jsonl"]),
        ("--data", ["evaluate", run, "--data", "absent.jsonl"]),
        ("--data", ["init", "smollm2", "--data", "absent.jsonl"]),
    ):
        assert work.refused(*arguments).startswith(f"{name}: there is no file "), arguments
    other = work.fit(name="other")
    assert "there is no such file" in work.refused("compare", run, other, "--data", "absent.jsonl")
    monkeypatch.setenv("HOME", str(work.path))
    assert "train.jsonl. Run `ltune evaluate" in work.refused("compare", run, other, "--data", "~/train.jsonl")
    Path("train.jsonl").rename("train2.jsonl")
    assert "train2.jsonl? Remove it" in work.refused("evaluate", other, "--data", "train2.jsonl", "--shots", 2)


def test_init_says_that_the_first_stage_has_not_got_the_users_rows(work):
    beir = write_beir(work)
    for name in ("a.yaml", "b.yaml"):
        work.ltune("init", "retriever", "--data", beir, "--output", name)
        assert "sample rows until you set data.train in llama2vec.yaml" in work.stderr

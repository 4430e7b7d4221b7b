"""The update is the whole batch's, by plain PEFT's autograd, however it is split."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import ltune
from ltune.model.network import Network
from ltune.objectives.contrastive import Contrastive
from tests.model.test_llama2vec import ROWS
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.retrieval import contrastive, passage, plain_embedding, queries
from tests.support.runs import PLAIN, assert_same_run, column, relative_error, slow, weights

ONE_STEP = {"data.global_batch_size": 8, "model.quantization": None, "trainer.gradient_clip_val": 0}
DROPOUT = {"model.lora.dropout": 0.3}


@pytest.fixture(autouse=True)
def rows(work):
    return work.write("queries.jsonl", queries())


@pytest.fixture
def embedded(monkeypatch):
    """Each pass's size, whether it had gradients, and its embeddings."""
    passes, embed = [], Network.embed

    def watched(network, batch):
        passes.append((len(batch), torch.is_grad_enabled(), (found := embed(network, batch)).detach()))
        return found

    monkeypatch.setattr(Network, "embed", watched)
    return passes


def test_loss_and_gradient_against_plain_peft_on_any_micro_batches(work, embedded):
    rows = queries(6)
    rows += [
        {"query": rows[0]["query"], "pos": [passage(1)], "neg": [passage(0)]},
        {"query": passage(2), "pos": ["fog"]},
    ]
    options = contrastive(work.write("a.jsonl", rows), temperature=0.1, dimensions=[16]) | ONE_STEP
    start = work.fit(options, name="start") / "adapter"  # so that B is not zero
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), start, is_trainable=True)
    texts = list(dict.fromkeys(text for row in rows for text in row["pos"] + row.get("neg", [])))
    tokenizer, total = AutoTokenizer.from_pretrained(tiny()), 0
    passages = torch.stack([plain_embedding(model, tokenizer, text) for text in texts])
    for row in rows:
        known = {row["query"], *(other["pos"][0] for other in rows if other["query"] == row["query"])}
        own = [texts.index(row["pos"][0]), *(n for n, text in enumerate(texts) if text not in known)]
        query = plain_embedding(model, tokenizer, row["query"])
        for width in (16, 64):
            total -= (functional.cosine_similarity(passages[own, :width], query[:width]) / 0.1).log_softmax(0)[0]
    (loss := total / 16).backward()
    expected = {name.replace(".default", ""): -0.1 * p.grad for name, p in model.named_parameters() if p.requires_grad}

    before, count = load_file(start / "adapter_model.safetensors"), len(rows) + len(texts)
    for name, split in {
        "whole": {},
        "cached": {"data.micro_batch_tokens": 40},
        "plain": PLAIN | {"data.micro_batch_size": 3},
    }.items():
        embedded.clear()
        run = work.fit(options | split | {"model.adapter.name_or_path": str(start)}, name=name)
        after = load_file(run / "adapter/adapter_model.safetensors")
        assert column(run, "train/loss") == pytest.approx([loss.item()], rel=1e-5)
        assert relative_error({key: after[key] - before[key] for key in after}, expected) < 1e-4
        assert sum(size for size, has_graph, _ in embedded if has_graph) == count
        assert any(not has_graph for _, has_graph, _ in embedded) == (name != "whole")


def test_a_positive_from_a_row_outside_the_batch_is_no_negative(work):
    rows = [{"query": "a", "pos": ["x"]}, {"query": "b", "pos": ["y"]}, {"query": "a", "pos": ["y"]}]
    examples = work.data(contrastive(work.write("a.jsonl", rows))).train_examples
    first, second, *_ = Contrastive().drawn([examples[0], examples[1]], np.random.default_rng(0))
    assert (first[0].extras["spared"].tolist(), second[0].extras["spared"].tolist()) == ([1], [])


@pytest.mark.parametrize(
    "more", [{}, *slow(PLAIN, {"model.gradient_checkpointing": True}, {"model.dtype": "bfloat16"})]
)
def test_the_second_pass_has_the_first_ones_dropout(work, embedded, more):
    work.fit(contrastive() | DROPOUT | more | {"data.micro_batch_tokens": 40})
    firsts, seconds = ([found for _, has_graph, found in embedded if has_graph is side] for side in (False, True))
    assert len(firsts) > 4
    assert all(any(torch.equal(first, second) for second in seconds) for first in firsts)


def test_resume_is_exact_with_dropout_and_drawn_negatives(work):
    options = contrastive(work.write("a.jsonl", queries(negatives=5)), negatives=2) | DROPOUT
    options |= {"data.micro_batch_tokens": 60, "trainer.max_epochs": 2, "data.val_size": 2}
    whole = work.fit(options, name="whole")
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=1))
    assert_same_run(resumed := work.fit(options, "--ckpt_path", "last"), whole)
    assert column(resumed, "val/ndcg_at_10") == column(whole, "val/ndcg_at_10") != [None] * 4


@pytest.mark.parametrize("failing", [1, *slow(2)])
def test_a_lack_of_memory_in_either_round_changes_nothing(work, monkeypatch, failing):
    options = contrastive() | ONE_STEP | {"data.micro_batch_tokens": 120}
    whole, embed, calls = weights(work.fit(options, name="whole")), Network.embed, []

    def short_of_memory(network, batch):
        calls.append(torch.is_grad_enabled())
        if calls[-1] and sum(calls) == 3 - failing:
            raise torch.OutOfMemoryError("out of memory")
        return embed(network, batch)

    monkeypatch.setattr(Network, "embed", short_of_memory)
    assert relative_error(weights(work.fit(options)), whole) < 1e-5
    assert "Out of memory in step 1" in work.stderr


@pytest.mark.parametrize("merge", [False, *slow(True)])
def test_it_goes_on_from_llama2vec_with_its_prompts(work, merge):
    plain = {"model.quantization": None}
    first = work.fit(plain | {"objective": "llama2vec", "data.train": work.write("a.jsonl", ROWS)}, name="first")
    run = work.fit(contrastive() | plain | {"model.adapter": {"name_or_path": str(first / "adapter"), "merge": merge}})
    work.ltune("export", run, "--format", "merged")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run / "merged"),
        AutoTokenizer.from_pretrained(run / "merged"),
    )
    for kind in ("query", "passage"):
        expected = plain_embedding(model, tokenizer, "Hello.", kind, llama2vec=True)
        torch.testing.assert_close(ltune.embed(ltune.Run(run), ["Hello."], kind)[0], expected, atol=1e-5, rtol=0)
    work.ltune("evaluate", first, "--data", work.write("b.jsonl", queries(10)[7:]))
    assert "nDCG@10" in work.stdout


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_and_a_stream(work, dtype):
    options = contrastive(temperature=0.1) | {
        "data.streaming": True,
        "trainer.max_steps": 2,
        "data.micro_batch_tokens": 60,
    }
    options["model.quantization"] = None  # weights that are rounded first fall into other bins
    exact, half = work.fit(options, name="exact"), work.fit(options | {"model.dtype": dtype})
    for name in ("train/loss", "grad_norm"):
        assert column(half, name)[0] == pytest.approx(column(exact, name)[0], rel=0.05)

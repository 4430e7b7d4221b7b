"""Llama2Vec against its formula, computed in two plain passes for each row."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ltune
from ltune.objectives.llama2vec import without_stop_words
from tests.support.runs import FULL, SGD, column, relative_error, trained_text, weights

ROWS = [
    {
        "input": "The user asks " * n,
        "output_summarize": f"The user asks {n}<s>",
        "output_predict": "It is 19." * (n % 3),
    }
    for n in range(1, 7)
]
ENDINGS = [
    '", summarize the above passage within eight words: <s1><s2><s3><s4><s5><s6><s7><s8>',
    '", predict the following passage within eight words: <s9><s10><s11><s12><s13><s14><s15><s16>',
]


@pytest.fixture
def options(work):
    return SGD | {"objective": "llama2vec", "data.train": work.write("a.jsonl", ROWS), "data.val": "a.jsonl"}


def test_the_three_terms_and_the_embeddings(work, options):
    run = work.fit(options | FULL)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    terms, embeddings = {"next_token": [], "summarize": [], "predict": []}, {"summarize": [], "predict": []}
    for row in ROWS:
        trunk = [tokenizer.bos_token_id, *encode('"'), *encode(row["input"])]
        for name, ending in zip(embeddings, ENDINGS, strict=True):
            with torch.no_grad():
                output = model(torch.tensor([trunk + encode(ending)]), output_hidden_states=True)
            embeddings[name].append(torch.nn.functional.normalize(output.hidden_states[-1][0, -8:].mean(0), dim=0))
            if targets := sorted(set(encode(row[f"output_{name}"])) - set(tokenizer.all_special_ids)):
                terms[name].append(-output.logits[0, -8:].amax(0).log_softmax(0)[targets].mean())
        terms["next_token"] += torch.nn.functional.cross_entropy(
            output.logits[0, 1 : len(trunk) - 1], torch.tensor(trunk[2:]), reduction="none"
        )
    means = {name: float(torch.stack(values).mean()) for name, values in terms.items()}
    means["loss"] = means["next_token"] + 0.05 * (means["summarize"] + means["predict"])
    assert {name: column(run, f"val/{name}")[-1] for name in means} == pytest.approx(means, rel=1e-5)
    assert all(column(run, f"train/{name}")[0] for name in means)
    for kind, name in (("passage", "summarize"), ("query", "predict")):
        torch.testing.assert_close(
            ltune.embed(ltune.Run(run), [row["input"] for row in ROWS], kind), torch.stack(embeddings[name])
        )


def test_under_qlora_the_new_tokens_train_and_the_micro_batch_does_not_matter(work, options):
    whole = weights(work.fit(options, name="whole"))
    plain = {"data.micro_batch_tokens": 1, "model.speed": {"flatten": False, "fused_loss": False, "fused_lora": False}}
    assert relative_error(weights(work.fit(options | plain, name="single")), whole) < 1e-5
    rows = next(tensor for name, tensor in whole.items() if "embed_tokens" in name)
    assert len(rows.unique(dim=0)) == 16
    assert ltune.embed(ltune.Run(work.path / "whole"), ["Hello"]).shape == (1, 64)


def test_only_the_passage_is_cut_and_all_trains_the_branches(work, options):
    data = work.data(options | {"data.cutoff_len": 130})
    first, second = data.train_set[5]
    assert trained_text(data, first).startswith('<s>"[The user')
    assert trained_text(data, first).endswith("]" + ENDINGS[0])
    assert "[" not in trained_text(data, second)
    assert len(first.ids) + len(data.encoder.tokenizer.encode(ENDINGS[1])) == 130
    data = work.data(options | {"data.train_on": "all"})
    assert trained_text(data, data.train_set[0][1]).endswith(f"[{ENDINGS[1]}]")


def test_stop_words_leave_the_targets_only(work, options):
    assert without_stop_words("THE cat's hat -- is_not here, Élan 42!") == "cat hat Élan 42"
    data = work.data(options | {"data.remove_stop_words": True})
    first, second = data.train_set[0]
    assert second.extras["predict"].tolist() == sorted(set(data.encoder.tokenizer.encode("19")))
    assert "The user" in trained_text(data, first)

"""Rows for a retriever, and its embeddings and its loss from plain transformers."""

import torch
from torch.nn import functional

from tests.support.runs import SGD, jsonl

TOPICS = ["tides", "bread", "comets", "violins", "glaciers", "spiders", "steel", "coffee", "maps", "fog"]
ENDINGS = {
    "passage": '", summarize the above passage within eight words: <s1><s2><s3><s4><s5><s6><s7><s8>',
    "query": '", predict the following passage within eight words: <s9><s10><s11><s12><s13><s14><s15><s16>',
}


def passage(n):
    return f"All about {TOPICS[n]}." + " Hello there" * (n % 4)


def queries(count=8, negatives=1):
    return [
        {"query": f"What of {TOPICS[n]}?", "pos": [passage(n)], "neg": [f"It is {n} {k}." for k in range(negatives)]}
        for n in range(count)
    ]


def contrastive(data="queries.jsonl", **arguments):
    return SGD | {"objective": {"name": "contrastive", **arguments}, "data.train": data}


def write_beir(work):
    """Ten passages, of which training has the first four."""
    corpus = [{"_id": f"d{n}", "title": TOPICS[n].title() * (n % 2), "text": passage(n)} for n in range(10)]
    work.write("beir/corpus-0.jsonl", corpus[:6])
    work.write("beir/corpus-1.jsonl", corpus[6:])
    asked = [{"_id": str(n), "text": f"What of {TOPICS[n]}?"} for n in range(4)]
    asked += [{"_id": f"t{n}", "text": f"Why {TOPICS[n]} and {TOPICS[9 - n]}?"} for n in range(8)]
    work.write("beir/queries.jsonl", jsonl(asked))
    header = "query-id\tcorpus-id\tscore\n"
    work.write("beir/qrels/train.tsv", header + "".join(f"{n}\td{n}\t1\n" for n in range(4)) + "0\td9\t0\n")
    work.write("beir/qrels/test.tsv", header + "".join(f"t{n}\td{n}\t2\nt{n}\td{n + 2}\t{n % 2}\n" for n in range(8)))
    return "beir"


def plain_embedding(model, tokenizer, text, kind="passage", llama2vec=False, room=None):
    def encode(part):
        return tokenizer(part, add_special_tokens=False).input_ids

    opening, ending = (encode('"'), encode(ENDINGS[kind])) if llama2vec else ([], encode("\nKeywords:"))
    ids = torch.tensor([[tokenizer.bos_token_id, *opening, *encode(text)[:room], *ending]])
    states = model(ids, output_hidden_states=True).hidden_states[-1][0]
    return functional.normalize(states[-8 if llama2vec else -1 :].mean(0), dim=0)

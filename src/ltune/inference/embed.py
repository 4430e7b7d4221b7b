"""Retrieval embeddings from a Llama2Vec run."""

import torch
from torch import Tensor

from ltune.data.tokens.llama2vec import Branch, PassageEncoder
from ltune.errors import require
from ltune.model.objectives.llama2vec import EMBEDDING_TOKENS
from ltune.model.planning.lengths import longest_together
from ltune.model.planning.probes import probing
from ltune.plugins import objective_rows
from ltune.run.loader import Run


def embed(run: Run, texts: list[str], kind: Branch = "passage", batch_size: int = 8) -> Tensor:
    """[texts, hidden size], of unit length, so that a dot product is a cosine. `kind` is passage or query.

    It loads the model, so pass many texts at once.
    """
    require(objective_rows(run.config) == "passages", f"{run.folder.path} was not trained with objective: llama2vec.")
    require(kind in ("passage", "query"), f"kind is passage or query, not {kind}.")
    require(texts and not isinstance(texts, str), "texts must be a list of at least one text.")
    tokenizer, network = run.encoder.tokenizer, run.load()
    encoder = PassageEncoder(tokenizer, run.config.data)
    with probing(network):
        longest = longest_together(network)
    batch_size = 1 if longest and longest < run.config.data.cutoff_len else batch_size
    embeddings = []
    with network.inference():
        for at in range(0, len(texts), batch_size):
            rows = [
                torch.tensor(encoder.sequence(tokenizer.encode(text), kind).ids).long()
                for text in texts[at : at + batch_size]
            ]
            # No token sees the padding that follows it, so no mask is needed.
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(network.device)
            hidden = network.decoder(ids, attention_mask=torch.ones_like(ids), use_cache=False)[0].float()
            embeddings += [
                states[len(row) - EMBEDDING_TOKENS : len(row)].mean(0) for states, row in zip(hidden, rows, strict=True)
            ]
    return torch.nn.functional.normalize(torch.stack(embeddings), dim=1).cpu()

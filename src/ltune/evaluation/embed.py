"""Retrieval embeddings from a run that trained them."""

import torch
from torch import Tensor

from ltune.errors import UserError, require
from ltune.loading.data import load_encoder
from ltune.loading.networks import load_network
from ltune.model.planning.lengths import max_batchable_length
from ltune.model.planning.probes import probing
from ltune.objectives.objective import Embedder, TextKind
from ltune.objectives.registry import build_objective
from ltune.run.run import Run


def embed(run: Run, texts: list[str], kind: TextKind = "passage", batch_size: int = 8) -> Tensor:
    """[texts, hidden size], of unit length, so that a dot product is a cosine. `kind` is passage or query.

    It loads the model, so pass many texts at once.
    """
    objective = build_objective(run.config)
    if not isinstance(objective, Embedder):
        name = run.config.objective_part.name
        raise UserError(f"{run.folder.path} was trained with objective: {name}, which gives no embeddings.")
    require(kind in ("passage", "query"), f"kind is passage or query, not {kind}.")
    require(texts and not isinstance(texts, str), "texts must be a list of at least one text.")
    encoder, network = load_encoder(run), load_network(run)
    with probing(network):
        longest = max_batchable_length(network)
    batch_size = 1 if longest and longest < run.config.data.cutoff_len else batch_size
    embeddings = []
    with network.inference():
        for at in range(0, len(texts), batch_size):
            rows = [torch.tensor(objective.tokens(encoder, text, kind)).long() for text in texts[at : at + batch_size]]
            # No token sees the padding that follows it, so no mask is needed.
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(network.device)
            hidden = network.decoder(ids, attention_mask=torch.ones_like(ids), use_cache=False)[0].float()
            embeddings += [objective.pool(states[: len(row)]) for states, row in zip(hidden, rows, strict=True)]
    return torch.nn.functional.normalize(torch.stack(embeddings), dim=1).cpu()

"""The embeddings of a run that trained them, by the pass that training made."""

from collections.abc import Iterator
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ltune.data.retrieval.frames import EmbeddingEncoder, TextKind
from ltune.errors import UserError, require
from ltune.hub import load_architecture
from ltune.loading.data import load_encoder
from ltune.loading.networks import load_fast
from ltune.loading.pretrained import Pretrained
from ltune.model.network import Network
from ltune.model.planning.dimensions import Dimensions
from ltune.objectives.reference import key_of
from ltune.run.run import Run
from ltune.types import Sequence


def embedding_encoder(run: Run) -> EmbeddingEncoder:
    if isinstance(encoder := load_encoder(run), EmbeddingEncoder):
        return encoder
    what = f"{run.folder.path} was trained with objective: {run.config.objective_part.name}, which"
    what = f"{run.written.model.name_or_path} is no run, and so" if isinstance(run, Pretrained) else what
    raise UserError(f"{what} gives no embeddings. Train it with objective: contrastive.")


def width_of(run: Run, dimensions: int | None, name: str = "dimensions") -> int:
    whole = Dimensions.of(load_architecture(run.tuned_config.model)).hidden
    require(dimensions is None or 1 <= dimensions <= whole, f"{name} must be from 1 to this model's {whole}.")
    return dimensions or whole


def unit_vectors(embeddings: Tensor, dimensions: int | None = None) -> Tensor:
    require(embeddings.isfinite().all(), "The model's embeddings are not finite. Train it with a wider model.dtype.")
    return normalize(embeddings[:, :dimensions])


def embeddings(network: Network, sequences: list[Sequence], most_texts: int | None) -> Iterator[dict[bytes, Tensor]]:
    """A micro-batch at a time, by `key_of`. Equal sequences are embedded once."""
    distinct = {key_of(sequence): (sequence,) for sequence in sequences}
    for batch in network.split(list(distinct.values()), network.scoring_budget(most_texts)):
        with torch.no_grad():
            found = network.embed(batch).cpu()
        yield dict(zip(map(key_of, batch), found, strict=True))


def embed(
    run: Run, texts: list[str], kind: TextKind = "passage", batch_size: int | None = None, dimensions: int | None = None
) -> Tensor:
    """[texts, dimensions], of unit length, so that a dot product is a cosine. It loads the model, so pass many texts.

    Args:
        run: One that was trained with objective: contrastive or llama2vec.
        texts: Each is cut as in training.
        kind: passage or query.
        batch_size: The most texts in one pass.
        dimensions: Keep so many first ones. Default: all.
    """
    encoder, width = embedding_encoder(run), width_of(run, dimensions)
    require(kind in get_args(TextKind), f"kind is passage or query, not {kind}.")
    are_texts = len(texts) and not isinstance(texts, str) and all(isinstance(text, str) for text in texts)
    require(are_texts, "texts must be a list of at least one text.")
    sequences = [encoder.embedded(text, kind) for text in texts]
    found = {key: own for part in embeddings(load_fast(run), sequences, batch_size) for key, own in part.items()}
    return unit_vectors(torch.stack([found[key_of(sequence)] for sequence in sequences]), width)

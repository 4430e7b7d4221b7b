"""Trying a run's embeddings: a few passages, ranked for a query by its tuned model and by its base."""

from fastapi import APIRouter
from fastapi.responses import Response

from ltune.errors import require
from ltune.web.ui.forms.fields import Faults
from ltune.web.ui.run_view import RunView
from ltune.web.ui.site import Here, TheRun, Typed

router = APIRouter()
_MOST_PASSAGES = 200


def _check(run: RunView) -> None:
    require(run.gives_embeddings or run.damage, f"{run.name} was not trained to give embeddings.")


@router.get("/run/search")
def page(site: Here, run: TheRun) -> Response:
    _check(run)
    return site.page("search", run=run)


@router.post("/run/search")
def search(site: Here, run: TheRun, texts: Typed) -> dict[str, str]:
    _check(run)
    query = texts.get("query", "").strip()
    passages = list(dict.fromkeys(filter(None, map(str.strip, texts.get("passages", "").split("\n")))))
    faults = {} if query else {"query": "Write a query."}
    if not 1 <= len(passages) <= _MOST_PASSAGES:
        faults["passages"] = f"Write from 1 to {_MOST_PASSAGES} passages, one on each line."
    if faults:
        raise Faults(faults)
    port = site.serve(run)

    def ranked(model: str) -> dict[str, tuple[int, float]]:
        """Each passage's rank and cosine, from the first down."""
        (asked,), vectors = (
            site.chat.embed(port, model, [query], "query"),
            site.chat.embed(port, model, passages, "passage"),
        )
        cosines = (sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors)
        order = sorted(zip(passages, cosines, strict=True), key=lambda pair: -pair[1])
        return {passage: (rank, cosine) for rank, (passage, cosine) in enumerate(order, 1)}

    return {"html": site.part("ranking", query=query, tuned=ranked("tuned"), base=ranked("base"))}

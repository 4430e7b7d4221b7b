"""The training rows that the tuned model still gets most wrong. They are often mislabelled."""

import heapq
import json
import logging

import numpy as np

from ltune.atomic import write_text
from ltune.data.corpus import Corpus
from ltune.errors import UserError
from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.outcomes import Problem
from ltune.evaluation.prompts import eval_rows
from ltune.loading.data import load_encoder
from ltune.run.evaluations import read_training_rows
from ltune.run.run import Run

log = logging.getLogger(__name__)

_LISTED = 100


def score_training_rows(run: Run, corpus: Corpus, count: int, tuned: EvaluatedModel) -> None:
    """A seeded sample of `count`, unless as many have been scored with these weights."""
    corpus = Corpus(corpus.stores, np.unique(corpus.members, axis=0))
    total, earlier = len(corpus), read_training_rows(run)
    if earlier and earlier["scored"] >= min(count, total):
        return
    corpus = corpus.keep(np.random.default_rng(0).permutation(total) < count, "not scored")
    losses = [outcome.loss or 0.0 for outcome in tuned.outcomes(list(map(Problem, corpus)), what="training rows")]
    highest = heapq.nlargest(_LISTED, range(len(corpus)), key=losses.__getitem__)
    listed = corpus.keep(np.isin(np.arange(len(corpus)), highest), "not listed")
    prompts = {(row.source, row.line): row.text for row in eval_rows(listed, load_encoder(run))}
    rows = []
    for number in highest:
        last = corpus[number][-1]
        trained = load_encoder(run).tokenizer.library.decode(last.ids[last.trained].tolist(), skip_special_tokens=True)
        prompt = prompts.get((last.source, last.line), "")
        place = {"source": last.source, "line": last.line}
        rows.append(place | {"loss": losses[number], "prompt": prompt, "trained": trained.strip()})
    record = {"step": run.step, "scored": len(corpus), "of": total, "highest": rows}
    try:
        write_text(run.folder.training_rows(run.digest), json.dumps(record, indent=2) + "\n")
    except UserError as error:
        log.warning(f"The losses of training rows are not saved. {error}")

"""The base model against the tuned one, by loss and by greedy generation."""

import gc
import json
import logging
from dataclasses import replace
from typing import Any

from ltune import plugins
from ltune.atomic import write_text
from ltune.config.data import Sources
from ltune.config.files import with_absolute_paths
from ltune.config.parts import PREFERENCES
from ltune.data.corpus import Corpus
from ltune.data.datamodule import DataModule
from ltune.data.labels import are_labels
from ltune.data.preferences import longer_wins
from ltune.data.reading.rows import listing
from ltune.data.tokens.encode import Encoder
from ltune.display import progress_bar
from ltune.errors import UserError, require
from ltune.inference.generate import Completion, Sampling, generate
from ltune.inference.prompts import Question, questions
from ltune.inference.scoring import score_answers, wilson_interval
from ltune.model import batches
from ltune.model.network import Network
from ltune.model.objectives.objective import Objective
from ltune.model.objectives.reference import Reference
from ltune.model.objectives.scores import Scores
from ltune.model.objectives.terms import Terms
from ltune.model.passes import Passes
from ltune.model.planning.footprint import preferred_tokens
from ltune.reports.page import write_report
from ltune.reports.results import read_evaluation
from ltune.reports.stamp import is_current, is_edited, write_card
from ltune.run.lineage import trained_prompts
from ltune.run.loader import Run
from ltune.run.metrics import read_metrics
from ltune.run.ownership import inputs_of, spare_inputs

log = logging.getLogger(__name__)


def _data(run: Run, source: Sources | None, max_examples: int | None) -> DataModule:
    run.explain_withheld(has_other_rows=bool(source))
    config = run.tuned_config
    options = config.data
    if source:
        columns = options.columns or options.sources("train")[0].columns
        options = replace(options, val=source, val_size=0, columns=columns, max_val_examples=None, streaming=False)
        options = replace(options, rules="auto")
        config = replace(config, data=options)
        spare_inputs(run.folder.predictions, inputs_of(with_absolute_paths(config)), "Give --data a copy of it.")
    require(
        options.val or options.val_size,
        f"{run.folder.path} was trained without validation data. Give some with --data.",
    )
    config = replace(config, data=replace(options, max_val_examples=max_examples or options.max_val_examples))
    data = plugins.build("datamodule", config.datamodule, DataModule, config)
    data.encoder = Encoder(data.config) if source and run.config.data.rules_version == 1 else run.encoder
    run.check_held_out(data)
    return data


def _loss_scores(
    network: Network, terms: Terms, reference: Reference | None, data: DataModule, name: str
) -> dict[str, Any]:
    options = data.config.data
    budget = batches.Budget(8192, preferred_tokens(network.device), options.micro_batch_size)
    passes, scores = (
        Passes(network, terms, reference, budget, options.cutoff_len),
        Scores(terms, True).to(network.device),
    )
    # Larger steps share more prefixes, but an objective that looks at a whole step must see those of validation.
    steps = data.val_steps(256 if type(terms.objective).prepare is Objective.prepare else options.global_batch_size)
    for step in progress_bar(f"Loss of the {name} model", len(steps), "batch", iterable=steps, leave=False):
        passes.validate(step, scores)
    results: dict[str, Any] = {key: float(value) for key, value in scores.compute().items()}
    for key in results.keys() & {"token_accuracy", "preference_accuracy", "chosen_likelier"}:
        results[f"{key}_interval"] = list(wilson_interval(round(results[key] * scores.count(key)), scores.count(key)))
    return results


def _completions(
    network: Network, asked: list[Question], max_new_tokens: int, batch_size: int, name: str
) -> list[Completion]:
    stream = generate(network, [question.prompt for question in asked], Sampling(max_new_tokens), batch_size)
    found = dict(iter(progress_bar(f"Answers of the {name} model", len(asked), "row", iterable=stream, leave=False)))
    return [found[index] for index in range(len(asked))]


def _labels(run: Run, asked: list[Question], references: list[str]) -> set[str]:
    distinct = set(references)
    is_small_set = are_labels(len(distinct), len(references), max(len(question.answer) for question in asked))
    known = set(run.record.labels)
    return distinct | known if is_small_set or distinct <= known else set()


def _left_out(corpus: Corpus) -> dict[str, int]:
    return {reason: count for store in corpus.stores for reason, count in store.tally.dropped.items()}


def evaluate(
    run: Run,
    source: Sources | None = None,
    max_examples: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 32,
) -> dict[str, Any]:
    """Score both models on the run's validation set, or on `source`, and save the predictions in the run folder.

    `max_new_tokens` defaults to one and a half times the longest reference, and 8 more. Preferences have no one right
    answer, so for them nothing is generated without it.
    """
    for name, value in (("max_examples", max_examples), ("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
        require(value is None or value >= 1, f"--{name} must be at least 1.")
    data = _data(run, source, max_examples)
    corpus, decode = data.val_set, run.encoder.tokenizer.decode
    assert corpus
    if source and (dropped := _left_out(corpus)):
        log.warning(f"Rows that are left out: {listing(dropped)}.")
    terms, reference = Terms.of(data.config), None
    asked = list(questions(corpus, data.encoder)) if max_new_tokens or data.encoder.rows not in PREFERENCES else []
    references = [decode(question.answer).strip() for question in asked]
    predictions: list[dict[str, Any]] = [
        {"source": question.source, "line": question.line, "prompt": question.text, "reference": reference}
        for question, reference in zip(asked, references, strict=True)
    ]
    results: dict[str, Any] = {"examples": len(corpus), "answered": len(asked), "step": run.step}
    results |= {"weights": run.digest, "held_out": bool(data.config.data.val_size)}
    read_metrics(run.folder.metrics)  # the report needs it, after all the work
    results["data"] = [store.reader.source.path for store in corpus.stores]
    prompts = trained_prompts(run)
    results["trained_on"] = seen = None if prompts is None else corpus.count_among(prompts)
    if seen:
        log.warning(f"{seen:,} of these {len(corpus):,} examples were trained on, which flatters the tuned scores.")
    if (earlier := read_evaluation(run)) and (earlier["data"], earlier["examples"]) != (results["data"], len(corpus)):
        log.info(f"This replaces the scores on {earlier['examples']:,} of the rows in {', '.join(earlier['data'])}.")
    if data.encoder.rows == "pairs":
        results["longer_wins"] = longer_wins(corpus)
    if asked:
        results["max_new_tokens"] = max_new_tokens or max(len(question.answer) for question in asked) * 3 // 2 + 8
    for name in ("base", "tuned"):
        network = run.load_fast(tuned=name == "tuned")
        if terms.objective.uses_reference and not reference:
            reference = Reference(network, data.config, None)
        results[name] = _loss_scores(network, terms, reference, data, name) | {"exact_match": None}
        if asked:
            completions = _completions(network, asked, results["max_new_tokens"], batch_size, name)
            answers, stopped = [decode(c.ids).strip() for c in completions], [c.stopped for c in completions]
            results[name] |= score_answers(answers, references, stopped, _labels(run, asked, references))
            for row, answer, has_stopped in zip(predictions, answers, stopped, strict=True):
                row |= {name: answer, f"{name}_stopped": has_stopped}
        del network
        gc.collect()  # one model in memory at a time

    try:
        _save(run, results, predictions)
    except UserError as error:  # the work is done, and the caller still gets its result
        log.warning(f"The scores are not saved. {error}")
    return results


def _save(run: Run, results: dict[str, Any], predictions: list[dict[str, Any]]) -> None:
    exports = [folder for folder in (run.result, run.folder.merged) if folder.is_dir() and is_current(run, folder)]
    edited = [folder for folder in exports if is_edited(run, folder)]
    write_text(run.folder.predictions, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in predictions))
    write_text(run.folder.evaluation, json.dumps(results, indent=2) + "\n")
    write_report(run)
    for folder in exports:
        if folder in edited:
            log.warning(f"{folder / 'README.md'} has been edited, so it is left as it is, without these scores.")
        else:
            write_card(run, folder, whole_model=folder != run.folder.adapter)

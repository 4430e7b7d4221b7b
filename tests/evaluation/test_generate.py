"""`generate`: its samples, its log-probabilities, its memory, and how often it waits for the device."""

import random
from collections import Counter
from dataclasses import replace

import bitsandbytes
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from ltune.engine.backends import Flat
from ltune.engine.coroutines import Request, completing
from ltune.engine.engine import Mode
from ltune.engine.generate import complete, generate, running
from ltune.engine.sampling import Draw, Sampling, choose
from ltune.errors import UserError
from ltune.model.hardware import HOST
from ltune.model.kernels.dense import Kept
from tests.evaluation.test_engine import START, both, load
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.rehearsal import rehearsing
from tests.support.runs import slow

HOT = Sampling(8, temperature=1.5, seed=3)
ENDLESS = Sampling(logit_bias={4: -100})
SETTINGS = {"top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.5}


@pytest.mark.parametrize("names", [(), *([name] for name in SETTINGS), SETTINGS])
def test_tokens_are_drawn_from_the_distribution_that_transformers_gives(names):
    logits, seen, count = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0)), [*range(0, 300, 3)], 4000
    processors = {
        "repetition_penalty": RepetitionPenaltyLogitsProcessor,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    expected = logits / 0.7
    for name in (name for name in processors if name in names):
        expected = processors[name](SETTINGS[name])(torch.tensor([seen]), expected)
    expected = expected[0].softmax(0)
    sampling = Sampling(temperature=0.7, **{name: SETTINGS[name] for name in names})
    tokens, log_probs = choose(logits.repeat(count, 1), [Draw(sampling, (n,), seen, []) for n in range(count)])
    torch.testing.assert_close(log_probs.exp(), expected[tokens])
    counts = tokens.bincount(minlength=300)
    assert ((counts - count * expected).abs() < 4 * (count * expected).sqrt() + 2).all()


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_sample_depends_on_its_seed_its_prompt_and_its_number_alone(architecture):
    network = both(architecture)[0]
    requests = [Request(START[:length], HOT, number) for length in (30, 5) for number in range(2)]
    requests += [Request(START, replace(HOT, seed=4)), Request(START[:9], Sampling(3))]
    requests += [Request(START[1:], replace(HOT, top_p=0.5, frequency_penalty=1.0))]
    alone = [complete(network, request).ids for request in requests]
    assert len(set(map(tuple, alone))) == len(requests)
    for order, batch_size in ((range(7), 8), (range(7)[::-1], 3)):
        together = dict(generate(network, [requests[n] for n in order], batch_size))
        assert [together[place].ids for place in range(7)] == [alone[n] for n in order]
    assert complete(network, Request(START, replace(HOT, seed=None))).ids not in alone


def test_a_completion_has_its_log_probabilities_and_why_it_ended():
    network, plain = both("llama")
    requests = [Request(START, replace(HOT, logit_bias={4: 5}), number, top_log_probs=2) for number in range(12)]
    completions = [completion for _, completion in generate(network, requests)]
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    for completion in completions:
        ids = [token.id for token in completion.tokens]
        assert ids == [*completion.ids, 4] if completion.stopped else len(ids) == 8
        logits = plain(torch.tensor([START + ids])).logits[0, len(START) - 1 : -1].detach()
        biased = logits.index_add(1, torch.tensor([4]), torch.full((len(ids), 1), 5.0))
        for token, own, sampled in zip(completion.tokens, logits.log_softmax(1), biased / 1.5, strict=True):
            assert token.log_prob == pytest.approx(own[token.id].item(), abs=1e-4)
            assert token.sampled_log_prob == pytest.approx(sampled.log_softmax(0)[token.id].item(), abs=1e-4)
            assert [other for other, _ in token.likeliest] == own.topk(2).indices.tolist()


@pytest.mark.parametrize("kept", [None, Kept])
def test_training_can_sample_between_its_updates(kept):
    network, request = load(tiny(), quantization={"type": "nf4"}).train(), Request(START, HOT)
    if kept:
        network.keep_dense(kept())
    state, speed_ups = torch.get_rng_state(), network.speed_ups
    before = complete(network, request)
    assert torch.equal(state, torch.get_rng_state())
    assert (network.training, network.speed_ups) == (True, speed_ups)
    for parameter in network.trainable().values():
        torch.nn.init.normal_(parameter, std=0.05)
    first = complete(network, request).tokens[0]
    network.unpatch()
    expected = network.language_model(torch.tensor([START])).logits[0, -1].log_softmax(0)
    assert first.log_prob == pytest.approx(expected[first.id].item(), abs=1e-4) != before.tokens[0].log_prob


@pytest.mark.parametrize("sampling", [Sampling(40), replace(HOT, max_new_tokens=40, frequency_penalty=0.1)])
def test_drafts_save_passes_and_change_no_answer(monkeypatch, sampling):
    def answer():
        with network.decoder.register_forward_hook(lambda *_: passes.append(1)):
            return complete(network, Request(START, replace(sampling, logit_bias={50: 12, 51: 9}), top_log_probs=1))

    network, passes = both("llama")[0], []
    drafted, count = answer(), len(passes)
    monkeypatch.setattr("ltune.model.hardware.Cpu.cheap_tokens", 1)
    plain = answer()
    assert (drafted.ids, len(passes) - count) == (plain.ids, 40)
    assert count < 35
    for ours, theirs in zip(drafted.tokens, plain.tokens, strict=True):
        assert (ours.log_prob, *ours.likeliest[0]) == pytest.approx((theirs.log_prob, *theirs.likeliest[0]), abs=1e-4)


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "dtype"), [("A100", torch.bfloat16), ("T4", torch.float16)])
def test_a_step_on_a_gpu_waits_once_and_multiplies_by_4_bit_weights(name, dtype, monkeypatch):
    settings = [Sampling(4), HOT, replace(HOT, **SETTINGS, presence_penalty=1.0)]
    with rehearsing(name):
        network, calls = load(tiny(), HOST, dtype, quantization={"type": "nf4"}), []
        with running(network) as engine:
            for number, sampling in enumerate(settings * 3):
                engine.add(completing(network, Request([*START, 50 + number], sampling, top_log_probs=number)))
            own = bitsandbytes.matmul_4bit
            monkeypatch.setattr(bitsandbytes, "matmul_4bit", lambda *a, **k: calls.append(1) or own(*a, **k))
            with Waits() as waits:
                for _ in range(3):
                    engine.step()
    assert engine.mode == Mode.SHARED
    assert (waits.count, len(calls)) == (3, 3 * 2 * 7)


def mixed_lengths():
    draw = random.Random(0)
    lengths = [*(draw.randint(5, 60) for _ in range(31)), 1500, *(draw.randint(5, 400) for _ in range(20))]
    return [
        Request(draw.choices(range(5, 300), k=n), replace(ENDLESS, max_new_tokens=draw.randint(1, 9))) for n in lengths
    ]


def watched_run(network, requests, memory=None):
    """The answers, and the slots and the tokens in use in each pass."""
    with running(network, 16, memory) as engine:
        sizes, cache = [], engine.flat.cache
        note = lambda *_: sizes.append((cache.nbytes // cache.token_bytes, cache.tokens_in_use))  # noqa: E731
        with network.decoder.register_forward_hook(note):
            answers = {n: answer.ids for n, answer in engine.run(completing(network, r) for r in requests)}
    assert cache.tokens_in_use == 0
    return answers, sizes


def test_the_cache_follows_the_tokens_in_use_under_its_budget():
    network, requests = both("llama")[0], mixed_lengths()
    answers, sizes = watched_run(network, requests)
    assert all(slots <= max(1.5 * tokens, 256) for slots, tokens in sizes)
    assert max(sizes)[0] > 3000
    within, sizes = watched_run(network, requests, memory=1600 * 512)
    assert max(sizes)[0] <= 1600
    assert within == answers


def test_answers_that_outgrow_the_budget_wait_and_stay_the_same():
    network = both("llama")[0]
    requests = [Request([50 + n] * 20, replace(HOT, max_new_tokens=60, logit_bias={4: -100})) for n in range(6)]
    (answers, _), (within, sizes) = watched_run(network, requests), watched_run(network, requests, 250 * 512)
    assert max(sizes)[0] <= 250
    assert within == answers


def test_a_batch_that_runs_out_of_memory_goes_on_in_halves(monkeypatch):
    def step(flat, reads, own=Flat.step):
        finished = own(flat, reads)
        if len(reads) > 2:
            raise torch.OutOfMemoryError
        return finished

    network, requests = both("llama")[0], [Request(START, HOT, number) for number in range(7)]
    expected = {n: answer.ids for n, answer in generate(network, requests)}
    monkeypatch.setattr(Flat, "step", step)
    assert {n: answer.ids for n, answer in generate(network, requests)} == expected


def test_a_row_of_nans_fails_alone():
    network = load(tiny())
    expected = complete(network, Request(START, HOT)).ids
    network.decoder.embed_tokens.weight.data[77] = np.nan
    with running(network) as engine:
        states = [engine.add(completing(network, Request(ids, HOT))) for ids in ([77] * 40, START)]
        while engine.states:
            engine.step()
    assert isinstance(states[0].error, UserError)
    assert states[1].result.ids == expected


@pytest.mark.parametrize("kind", ["bloom", *slow("rwkv")])
def test_a_model_that_cannot_run_flat_reads_each_token_once(kind):
    network, shapes = load(shrunk(kind)), Counter()
    requests = [Request(START[:length], replace(ENDLESS, max_new_tokens=5)) for length in (30, 20, 25)]
    with running(network) as engine:
        embeddings = network.language_model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, inputs, __: shapes.update([tuple(inputs[0].shape)]))
        assert len(dict(engine.run(completing(network, request) for request in requests))) == 3
    assert shapes == ({(1, 30): 1, (1, 20): 1, (1, 25): 1, (1, 1): 12} if kind == "rwkv" else {(3, 30): 1, (3, 1): 4})

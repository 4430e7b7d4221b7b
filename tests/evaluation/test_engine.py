"""The engine against plain transformers, which reads each sequence alone and from its start."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ltune.config.files import parse_config
from ltune.data.tokens.encode import Encoder
from ltune.engine import attention
from ltune.engine.coroutines import ranking
from ltune.engine.engine import Mode
from ltune.engine.generate import running
from ltune.engine.reads import Read
from ltune.engine.sampling import Sampling
from ltune.evaluation.outcomes import Problem, solve
from ltune.model.kernels.dense import Kept
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.types import Sequence
from tests.support.families import shrunk
from tests.support.models import tiny, tokenizer
from tests.support.runs import slow

START = list(range(10, 40))


def load(folder, device="cpu", dtype=torch.float32, **model):
    config = parse_config(
        {"model": {"name_or_path": str(folder), "quantization": None} | model, "data": {"train": "a"}}
    )
    network = Network.load(config, Encoder(config).vocabulary(True), torch.device(device), dtype)
    choose_speed_ups(network, config.model)
    return network.eval()


@cache
def vocabulary_size():
    return len(tokenizer())


@cache
def both(architecture):
    folder = tiny(architecture)
    network = load(folder).keep_dense()
    with running(network):  # its check, whose passes no test is to count
        pass
    return network, AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def asking(ids, asked=1):
    """For the log-probabilities of all tokens."""
    return Read(ids, asked, np.tile(np.arange(vocabulary_size()), (asked, 1)))


def wandering(seed, longest=60):
    """It goes on by a token or by many, goes back, and starts with all, some or none of a shared prefix."""
    draw, seen = random.Random(seed), []
    ids = [*START[: draw.choice([30, 30, 30, 12, 0])], 50]
    for _ in range(draw.randint(0, 5)):
        ids = ids[: draw.choice([len(ids)] * 3 + [draw.randint(1, len(ids))])]
        ids = ids + draw.choices(range(50, 54), k=draw.choice([1, 1, 1, 3, longest]))
        read = asking(ids, draw.choice([1, 1, draw.randint(1, min(len(ids), 200))]))
        seen.append((read, (yield read)))
    return seen


def assert_reads_as_alone(network, plain, coroutines, tolerance=2e-5, slots=4, memory=None):
    with running(network, slots, memory) as engine:
        results = dict(engine.run(coroutines))
    assert sorted(results) == list(range(len(coroutines)))
    for read, scores in (pair for seen in results.values() for pair in seen):
        expected = plain(torch.tensor([read.ids])).logits[0, -read.asked :].log_softmax(1)
        torch.testing.assert_close(torch.tensor(scores.log_probs), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        "gemma2",
        "gpt2",
        "lfm2",
        "qwen3_5_text",
        "gemma4_text",
        "gpt_oss",
        "llama4_text",
        "bloom",
        *slow("mistral", "mixtral", "phi"),
    ],
)
def test_every_read_gets_the_logits_of_its_sequence_alone(architecture):
    """Also where the budget holds two or three sequences."""
    for memory in (None, 100_000):
        assert_reads_as_alone(*both(architecture), [wandering(seed) for seed in range(14)], memory=memory)
    with running(both(architecture)[0]) as engine:
        assert engine.mode == (Mode.PADDED if architecture == "bloom" else Mode.SHARED)


def test_layers_that_reuse_keys_and_values_store_none():
    with running(both("gemma4_text")[0]) as engine:
        list(engine.run([wandering(0)]))
        assert engine.flat.cache.token_bytes == 4 * 2 * 2 * (16 + 32)


def test_a_long_read_is_taken_in_parts():
    assert_reads_as_alone(*both("llama"), [wandering(seed, 500) for seed in range(8)], 1e-4)


def test_short_answers_do_not_attend_as_far_as_a_long_neighbour(monkeypatch):
    def stepping(length):
        seen = []
        for ids in ([60 + length] * length, [60 + length] * length + [60]):
            seen.append((asking(ids), (yield asking(ids))))
        return seen

    def attend_in(call, *rest, own=attention._attend_in):
        if call.tokens.shape[1] == 1:
            keys.add((len(call.tokens), call.keys))
        return own(call, *rest)

    keys, lengths, models = set(), (200, *range(3, 10)), both("llama")
    monkeypatch.setattr(attention, "_attend_in", attend_in)
    assert_reads_as_alone(*models, [*map(stepping, lengths)], slots=8)
    assert keys == {(1, 201), (7, 10)}


def test_a_hybrid_goes_on_from_shared_states_and_keeps_few():
    """Three questions behind one system prompt, with four samples of each. A short pass cuts the prompts up."""

    def sample(question, number):
        seen, ids = [], [*START * 3, *[60 + question] * 20]
        for _ in range(3):
            seen.append((asking(ids), (yield asking(ids))))
            ids = [*ids, 70 + number]
        return seen

    (network, plain), tokens = both("qwen3_5_text"), []
    for room in (768, 40):
        counting = network.decoder.embed_tokens.register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
        with pytest.MonkeyPatch.context() as patch, counting:
            patch.setattr(network.hardware, "engine_tokens", room)
            assert_reads_as_alone(network, plain, [sample(*divmod(n, 4)) for n in range(12)], slots=12)
        assert sum(tokens) == 2 * 90 + 3 * 19 + 12 * 3
        tokens.clear()
    with running(network, 2) as engine:
        list(engine.run([sample(question, 0) for question in range(30)]))
        assert len(engine.flat.states._pools[0]) <= 20


WITH_STATES = ["qwen3_5", "mamba2", "bamba", "jamba", "kimi_linear", "olmo_hybrid", "roberta"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "deepseek_v3", "phi3", "gemma3", "bart", *WITH_STATES])
def test_other_families(kind):
    targets = {"lora": {"target_modules": ["in_proj"]}} if kind == "mamba2" else {}
    network, plain = (load(shrunk(kind), **targets) for _ in range(2))
    plain.unpatch()
    assert_reads_as_alone(network, plain.model, [wandering(n) for n in range(10)], 1e-4)


def test_a_row_joins_as_soon_as_another_leaves():
    def reads(count):
        for length in range(count):
            yield Read(START[: length + 1])

    network, passes = both("llama")[0], []
    with network.decoder.register_forward_hook(lambda *_: passes.append(1)), running(network, 2) as engine:
        assert [number for number, _ in engine.run([*map(reads, (9, 3, 3, 3))])] == [1, 2, 0, 3]
    assert len(passes) == 9


def test_a_prefix_is_computed_once():
    """Four system prompts, for rows that run together and for rows that come later."""

    def reads(ids):
        yield Read(ids)

    network, tokens = both("llama")[0], []
    coroutines = [reads([*[system] * 30, question]) for system in range(10, 14) for question in range(50, 58)]
    count = network.decoder.embed_tokens.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    with count, running(network, 4) as engine:
        assert len(dict(engine.run(coroutines))) == 32
    assert sum(tokens) == 4 * 30 + 32


@pytest.mark.parametrize(("architecture", "kept"), [("qwen2", None), ("qwen3", Kept()), ("mistral", None)])
def test_a_fused_layer_reads_as_its_modules_do(architecture, kept):
    """With biases, norms of the heads or a window; and with the adapter merged or apart."""
    network, plain = (load(tiny(architecture), quantization={"type": "nf4"}) for _ in range(2))
    for name, parameter in (*network.trainable().items(), *plain.trainable().items()):
        torch.nn.init.normal_(parameter, std=0.05, generator=torch.Generator().manual_seed(len(name)))
    plain.unpatch()
    with running(network.keep_dense(kept)):  # its check runs the layer's own modules too
        pass
    network.layers[0].self_attn.forward = lambda *_, **__: pytest.fail("the layer ran its own modules")
    assert_reads_as_alone(network, plain.language_model, [wandering(seed) for seed in range(6)], 1e-4)


def log_prob(plain, prompt, ids):
    logits = plain(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(ids)), ids].sum().item()


def test_ranking_finds_what_scoring_every_choice_would():
    (network, plain), draw = both("llama"), random.Random(0)
    choices = [[*ids, 4] for ids in {tuple(draw.choices(range(50, 54), k=draw.randint(2, 3))) for _ in range(25)}]
    prompts = [[*START, token] for token in range(60, 66)]
    with running(network, 4) as engine:
        found = dict(engine.run([ranking(prompt, choices) for prompt in prompts]))
    for number, prompt in enumerate(prompts):
        scores = [log_prob(plain, prompt, ids) for ids in choices]
        assert found[number] == (np.argmax(scores), pytest.approx(max(scores), abs=1e-4))
    assert len({best for best, _ in found.values()}) > 1


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_loss_answer_and_label_are_those_of_separate_passes(architecture):
    """The references follow the greedy answer for none, some or all of its tokens."""
    (network, plain), labels, problems, expected = both(architecture), {"a": [50, 4], "b": [51, 4]}, [], []
    for right in range(7):
        prompt = [*START, 60 + right]
        greedy = plain.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :].tolist()
        answer = [*greedy[:right], 70, 71, 4]
        sequence = Sequence(np.array(prompt + answer, np.int32), np.arange(len(prompt + answer)) >= len(prompt))
        problems.append(Problem((sequence,), prompt, labels))
        label = max(labels, key=lambda label: log_prob(plain, prompt, labels[label]))
        expected.append((-log_prob(plain, prompt, answer), greedy, label, log_prob(plain, prompt, labels[label])))
    found = dict(solve(network, [*problems, Problem(problems[3].example)], Sampling(5), 3))
    for number, (loss, greedy, label, chance) in enumerate(expected):
        outcome = found[number]
        assert (outcome.total_loss, np.log(outcome.confidence)) == pytest.approx((loss, chance), rel=1e-5)
        assert (outcome.ids + [4] * outcome.stopped, outcome.label) == (greedy, label)
        assert outcome.right_tokens == min(number, 5)
    assert found[7][:3] == pytest.approx(found[3][:3], rel=1e-5)


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_kept_weights_are_dequantized_once_as_far_as_memory_allows(quantization, monkeypatch):
    def logits():
        with network.inference() as model:
            return model(torch.tensor([START])).logits

    network, calls = load(tiny("qwen2"), quantization={"type": quantization}), []
    for name, parameter in network.trainable().items():
        torch.nn.init.normal_(parameter, std=0.05, generator=torch.Generator().manual_seed(len(name)))
    expected, kind = logits(), type(network.layers[0].mlp.up_proj.base_layer)
    for name, own in (("dequantize", kind.dequantize), ("forward", kind.forward)):
        monkeypatch.setattr(kind, name, lambda *a, own=own: calls.append(1) or own(*a))
    for free, kept, fewest, most in ((10**9, None, 0, 0), (10**9, Kept(), 0, 0), (250_000, None, 1, 13)):
        monkeypatch.setattr("ltune.model.host_memory.free", lambda free=free: free)
        network._dense = {}
        network.keep_dense(kept)
        calls.clear()
        torch.testing.assert_close(logits(), expected, rtol=1e-5, atol=1e-5)
        assert fewest <= len(calls) <= most


def test_models_that_share_dense_copies_share_one_budget(monkeypatch):
    monkeypatch.setattr("ltune.model.host_memory.free", lambda: 250_000)
    kept, networks = Kept(), [load(tiny(), quantization={"type": "nf4"}) for _ in range(2)]
    for network in networks:
        network.keep_dense(kept)
    assert 90_000 < sum(weight.nbytes for weight in kept.weights.values()) <= 125_000

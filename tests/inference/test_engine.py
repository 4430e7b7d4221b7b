"""The engine against plain transformers, which reads each sequence alone and from its start."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ltune.config.files import parse_config
from ltune.data.tokens.encode import Encoder
from ltune.inference.engine import cache as slot_cache
from ltune.inference.engine.engine import running
from ltune.inference.engine.programs import Read, ranking
from ltune.inference.generate import Sampling, generate
from ltune.inference.outcomes import Problem, solve
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.types import Sequence
from tests.support.families import shrunk
from tests.support.models import tiny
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
def both(architecture):
    folder = tiny(architecture)
    return load(folder).keep_dense(), AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def wandering(seed, longest=60):
    """It goes on by a token or by many, goes back, and starts with all, some or none of the shared start."""
    draw, seen = random.Random(seed), []
    ids = [*START[: draw.choice([30, 30, 30, 12, 0])], 50]
    for _ in range(draw.randint(0, 5)):
        ids = ids[: draw.choice([len(ids)] * 3 + [draw.randint(1, len(ids))])]
        ids = ids + draw.choices(range(50, 54), k=draw.choice([1, 1, 1, 3, longest]))
        read = Read(ids, draw.choice([1, 1, draw.randint(1, min(len(ids), 200))]))
        seen.append((read, (yield read)))
    return seen


def assert_reads_as_alone(network, plain, start, programs, tolerance=2e-5, slots=4):
    with running(network, slots, start) as engine:
        results = dict(engine.run(programs))
    assert sorted(results) == list(range(len(programs)))
    for read, logits in (pair for seen in results.values() for pair in seen):
        expected = plain(torch.tensor([read.ids])).logits[0, -read.asked :]
        torch.testing.assert_close(logits.cpu(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma2", "gpt2", "lfm2", *slow("mistral", "mixtral", "phi", "bloom")]
)
def test_every_read_gets_the_logits_of_its_sequence_alone(architecture):
    for start in (START, []):
        assert_reads_as_alone(*both(architecture), start, [wandering(seed) for seed in range(14)])


def test_a_long_read_is_taken_in_parts():
    assert_reads_as_alone(*both("llama"), START, [wandering(seed, 500) for seed in range(8)], 1e-4)


def test_short_answers_do_not_attend_as_far_as_a_long_neighbour(monkeypatch):
    def stepping(length):
        seen = []
        for ids in ([50 + length % 7] * length, [50 + length % 7] * length + [60]):
            seen.append((Read(ids), (yield Read(ids))))
        return seen

    def part(q, pair, *rest, own=slot_cache._part):
        if q.shape[1] == 1:
            keys.add((len(q), pair[0].shape[2]))
        return own(q, pair, *rest)

    keys, lengths = set(), (200, *range(3, 10))
    monkeypatch.setattr(slot_cache, "_part", part)
    assert_reads_as_alone(*both("llama"), [], [*map(stepping, lengths)], slots=8)
    assert keys == {(1, 201), (8, 10)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "deepseek_v3", "qwen3_5_text", "mamba2", "phi3", "gemma3"])
def test_other_families(kind):
    targets = {"lora": {"target_modules": ["in_proj"]}} if kind == "mamba2" else {}
    network, plain = (load(shrunk(kind), **targets) for _ in range(2))
    plain.rest()
    assert_reads_as_alone(network, plain.model, START, [wandering(n) for n in range(10)], 1e-4)


@pytest.mark.gpu
def test_on_a_gpu_in_half_precision():
    network = load(tiny(), "cuda", torch.bfloat16).keep_dense()
    assert_reads_as_alone(network, both("llama")[1], START, [wandering(seed) for seed in range(14)], 0.1)


def test_a_row_joins_as_soon_as_another_leaves():
    def reads(count):
        for length in range(count):
            yield Read(START[: length + 1])

    network, passes = both("llama")[0], []
    with network.decoder.register_forward_hook(lambda *_: passes.append(1)), running(network, 2, []) as engine:
        assert [number for number, _ in engine.run([*map(reads, (9, 3, 3, 3))])] == [2, 3, 0, 1]
    assert len(passes) == 9


def test_neighbours_take_over_each_others_slots():
    """Four slots and four system prompts: each is computed once, not once for each slot."""

    def reads(ids):
        yield Read(ids)

    network, tokens = both("llama")[0], []
    programs = [reads([*[system] * 30, question]) for system in range(10, 14) for question in range(50, 58)]
    count = network.decoder.embed_tokens.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    with count, running(network, 4, []) as engine:
        assert len(dict(engine.run(programs))) == 32
    assert sum(tokens) == 4 * 30 + 32


@pytest.mark.parametrize(("architecture", "kept"), [("qwen2", None), ("qwen3", {}), ("mistral", None)])
def test_a_fused_layer_reads_as_its_modules_do(architecture, kept):
    """With biases, norms of the heads or a window; and with the adapter merged or apart."""
    network, plain = (load(tiny(architecture), quantization={"type": "nf4"}) for _ in range(2))
    for name, parameter in (*network.trainable().items(), *plain.trainable().items()):
        torch.nn.init.normal_(parameter, std=0.05, generator=torch.Generator().manual_seed(len(name)))
    plain.rest()
    network.keep_dense(kept)
    network.layers[0].self_attn.register_forward_hook(lambda *_: pytest.fail("the layer ran its own modules"))
    assert_reads_as_alone(network, plain.language_model, START, [wandering(seed) for seed in range(6)], 1e-4)


def log_prob(plain, prompt, ids):
    logits = plain(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(ids)), ids].sum().item()


def test_ranking_finds_what_scoring_every_choice_would():
    (network, plain), draw = both("llama"), random.Random(0)
    choices = [[*ids, 4] for ids in {tuple(draw.choices(range(50, 54), k=draw.randint(2, 3))) for _ in range(25)}]
    prompts = [[*START, token] for token in range(60, 66)]
    with running(network, 4, START) as engine:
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


def test_a_seeded_answer_does_not_depend_on_its_neighbours():
    network, sampling = both("llama")[0], Sampling(8, temperature=1.5, top_p=0.9, seed=3)
    alone, among = (dict(generate(network, [START] * count, sampling)) for count in (1, 3))
    assert alone[0] == among[0] != among[1]


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_kept_weights_are_dequantized_once_as_far_as_memory_allows(quantization, monkeypatch):
    def logits():
        with network.inference() as model:
            return model(torch.tensor([START])).logits

    network, calls = load(tiny("qwen2"), quantization={"type": quantization}), []
    for name, parameter in network.trainable().items():
        torch.nn.init.normal_(parameter, std=0.05, generator=torch.Generator().manual_seed(len(name)))
    expected, kind = logits(), type(network.layers[0].mlp.up_proj.base_layer)
    monkeypatch.setattr(kind, "dequantize", lambda *a, own=kind.dequantize: calls.append(1) or own(*a))
    for free, kept, fewest, most in ((10**9, None, 0, 0), (10**9, {}, 0, 0), (250_000, None, 1, 13)):
        monkeypatch.setattr("ltune.model.speed.dense.free_memory", lambda _, free=free: free)
        network._dense = {}
        network.keep_dense(kept)
        calls.clear()
        torch.testing.assert_close(logits(), expected, rtol=1e-5, atol=1e-5)
        assert fewest <= len(calls) <= most

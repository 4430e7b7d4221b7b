"""Each family against plain transformers: tokens, loss, gradients and greedy answers, on every path."""

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from ltune.engine.check import choose_mode, is_plain
from ltune.engine.coroutines import Request, completing
from ltune.engine.engine import Engine, Mode
from ltune.engine.sampling import Sampling
from ltune.images.families import FAMILIES
from ltune.model.hardware import HOST, hardware_of
from ltune.model.network import Network
from ltune.model.planning.probes import probing
from ltune.model.planning.selfcheck import check_speed_ups
from ltune.model.vision import scene
from ltune.model.vision.onednn import OneDnn
from tests.support.runs import relative_error, slow
from tests.support.vision import ROWS, plain_inputs, processor_of, seeing

NAMED = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "mistral3"]
EVERY = [*NAMED, *slow(*sorted(FAMILIES.keys() - set(NAMED)))]


def opened(work, family, options=None):
    data = work.data({"model.name_or_path": str(seeing(family)), "model.quantization": None} | (options or {}))
    return data, Network.load(data.config, data.vocabulary, HOST, torch.float32)


def gradients(network, loss):
    network.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in network.trainable().items()}


def assert_plain_update(work, family, data, network, paths):
    inputs = [plain_inputs(processor_of(family), row, work.path, answered=True) for row in ROWS]
    sequences, placeholder = [example[0] for example in data.train_set], network.language_model.config.image_token_id
    for sequence, theirs in zip(sequences, inputs, strict=True):
        assert [placeholder if token < 0 else token for token in sequence.ids] == theirs["input_ids"][0].tolist()
        assert sequence.labels.tolist() == theirs["labels"][0].tolist()
    with probing(network):
        network.use(frozenset())
        loss = sum(network.model(**row, use_cache=False).loss * (row["labels"] >= 0).sum() for row in inputs)
        expected = gradients(network, loss)
        for speed_ups in paths:
            network.use(frozenset(speed_ups))
            ours = network(sequences)["next_token"]
            assert ours.item() == pytest.approx(loss.item(), rel=1e-5), speed_ups
            with network.patched():
                assert relative_error(gradients(network, ours), expected) < 1e-4, speed_ups
    return expected


@pytest.mark.parametrize("family", EVERY)
def test_loss_update_and_answers_are_those_of_transformers(work, family, seen):
    data, network = opened(work, family)
    assert not any(check_speed_ups(network, data.config.model).values())
    fast = network.speed_ups
    assert {"flatten", "share_prefixes", "fused_loss"} <= fast
    assert_plain_update(work, family, data, network, [fast, (), {"fused_loss"}, {"flatten", "share_prefixes"}])

    prompts = [s.id_list()[: s.trained.argmax()] for (s,) in data.train_set]
    network.use(fast)
    assert choose_mode(network) == Mode.SHARED
    with network.inference(plain=True) as model:
        inputs = (plain_inputs(processor_of(family), row, work.path) for row in ROWS)
        whole = [model.generate(**row, max_new_tokens=4, do_sample=False)[0].tolist() for row in inputs]
    expected = [ids[len(prompt) :] for ids, prompt in zip(whole, prompts, strict=True)]
    for mode in (Mode.SHARED, Mode.PADDED, Mode.UNCACHED):
        with network.inference(is_plain(network, mode)):
            answers = Engine(network, mode, 8, 2**24, retries=False).run(
                completing(network, Request(prompt, Sampling(4))) for prompt in prompts
            )
            assert [[token.id for token in answer.tokens] for _, answer in sorted(answers)] == expected, mode
    assert len(seen) == len(set(seen)) == 3


@pytest.mark.parametrize("keys", ["train_projector", "tower_adapter", *slow("train_projector tower_adapter")])
@pytest.mark.parametrize("family", ["qwen2_5_vl", *slow(*sorted(FAMILIES.keys() - {"qwen2_5_vl"}))])
def test_a_trained_projector_or_tower_gets_the_gradients_of_transformers(work, family, keys, seen):
    data, network = opened(work, family, {f"model.{key}": True for key in keys.split()})
    assert not any(check_speed_ups(network, data.config.model).values())
    found = assert_plain_update(work, family, data, network, [network.speed_ups, ()])

    moved = [
        name for name, gradient in found.items() if (gradient.any() and "vis" in name) or "modules_to_save" in name
    ]
    assert any("modules_to_save" in name for name in moved) == ("train_projector" in keys)
    assert any("lora_" in name for name in moved) == ("tower_adapter" in keys)
    assert len(seen) == (6 if "tower_adapter" in keys else 3)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", *slow("qwen3_5", "idefics3")])
def test_a_prompt_that_is_read_in_chunks_gets_the_same_scores(work, family, monkeypatch):
    data, network = opened(work, family)
    check_speed_ups(network, data.config.model)
    prompts = [s.id_list()[: s.trained.argmax()] for (s,) in data.train_set]

    def scores():
        with network.inference():
            requests = (Request(prompt, Sampling(2, repetition_penalty=1.2)) for prompt in prompts)
            answers = Engine(network, Mode.SHARED, 8, 2**24, retries=False).run(
                completing(network, r) for r in requests
            )
            return [token.log_prob for _, answer in sorted(answers) for token in answer.tokens]

    whole = scores()
    monkeypatch.setattr(type(network.hardware), "engine_tokens", 7)
    assert scores() == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "broken", "stand_in"),
    [
        ("qwen2_5_vl", "_positions", lambda length, _: scene.np.tile(scene.np.arange(length), (3, 1))),
        ("gemma3", "tokens_ahead", lambda ids, real=scene.tokens_ahead: real(ids).clip(max=1)),
    ],
)
def test_the_start_up_checks_find_a_flat_row_that_misplaces_images(work, monkeypatch, family, broken, stand_in):
    data, network = opened(work, family, {"model.speed.fused_lora": False, "model.speed.fused_loss": False})
    assert not check_speed_ups(network, data.config.model)["flatten"]
    monkeypatch.setattr(scene, broken, stand_in)
    if family == "gemma3":
        assert choose_mode(network) == Mode.PADDED
    assert "differ" in check_speed_ups(network, data.config.model)["flatten"]
    assert not check_speed_ups(network, data.config.model, images=False)["flatten"]


@pytest.mark.skipif(not hardware_of(HOST).has_onednn(torch.float32), reason="needs oneDNN")
def test_onednn_computes_what_torch_does():
    q, k, v, mask = *torch.randn(3, 2, 3, 300, 8), torch.randn(300, 300)
    weight, bias = torch.randn(5, 8), torch.randn(5)

    def results():
        attended = [scaled_dot_product_attention(q, k, v, **more) for more in ({}, {"scale": 1}, {"attn_mask": mask})]
        return *attended, scaled_dot_product_attention(q, k, v, is_causal=True), linear(q.transpose(1, 2), weight, bias)

    with OneDnn():
        ours = results()
    torch.testing.assert_close(ours, results())

"""The engine against transformers' `generate` and `generate_batch`, and the memory of its cache.

python benchmarks/generation.py DATA_FOLDER [engine] [generate] [generate_batch] [cache]
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from ltune.engine.coroutines import Request, completing
from ltune.engine.generate import generate, running
from ltune.engine.sampling import Sampling
from ltune.loading.networks import load_fast
from ltune.loading.pretrained import open_model
from ltune.model.hardware import default_device, hardware_of
from ltune.model.network import Network

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("engine", "generate", "generate_batch", "cache")
PROMPTS = SAMPLES = 8


def by_engine(network: Network, prompts: list[list[int]], tokens: int) -> int:
    sampling = Sampling(tokens, temperature=1.0, seed=0)
    requests = [Request(prompt, sampling, number) for prompt in prompts for number in range(SAMPLES)]
    return sum(len(completion.tokens) for _, completion in generate(network, requests))


def settings(model, tokens: int) -> GenerationConfig:
    ids = {"eos_token_id": model.config.eos_token_id, "pad_token_id": model.config.eos_token_id}
    return GenerationConfig(max_new_tokens=tokens, do_sample=True, top_k=0, num_return_sequences=SAMPLES, **ids)


def by_generate(model, prompts: list[list[int]], tokens: int) -> int:
    width, stop = max(map(len, prompts)), model.config.eos_token_id
    ids = torch.tensor([[stop] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    rows = model.generate(ids, attention_mask=mask, generation_config=settings(model, tokens))[:, width:].tolist()
    return sum(row.index(stop) + 1 if stop in row else len(row) for row in rows)


def by_generate_batch(model, prompts: list[list[int]], tokens: int) -> int:
    """Small pages let a prompt's samples share it. A cache of the size that is needed spares filling a larger one."""
    pages = PROMPTS * SAMPLES * (max(map(len, prompts)) + tokens + 32) // 32
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=pages, max_batch_tokens=1024)
    outputs = model.generate_batch(prompts, settings(model, tokens), batching).values()
    assert len(outputs) == len(prompts) * SAMPLES
    return sum(len(output.generated_tokens) for output in outputs)


def measure_cache(network: Network, prompts: list[list[int]]) -> None:
    """31 short requests, a long one among more short ones, and the short ones again."""
    draw = random.Random(0)
    long = [token for prompt in prompts[:12] for token in prompt]
    asked = [*prompts[:31], long, *prompts[31:47], *prompts[:8]]
    requests = [Request(prompt, Sampling(draw.randint(2, 24))) for prompt in asked]
    with running(network, 32) as engine:
        cache, passes = engine.flat.cache, []
        with network.decoder.register_forward_hook(lambda *_: passes.append((cache.nbytes, cache.tokens_in_use))):
            dict(engine.run(completing(network, request) for request in requests))
            mixed = len(passes)
            dict(engine.run([completing(network, Request(long[:683], Sampling(1)))]))
    ratios = [held / (tokens * cache.token_bytes) for held, tokens in passes[:mixed] if tokens >= 171]
    print(f"cache: {median(ratios):.2f} times the tokens in use in the median pass, and {max(ratios):.2f} at most")
    sizes = {held for held, _ in passes}
    print(f"cache: {max(sizes) / 2**20:.0f} MiB at its peak, and {len(sizes)} sizes in {mixed} passes")
    print(f"cache: then {passes[-1][0] / 2**20:.0f} MiB for a prompt of {683 * cache.token_bytes / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--max_new_tokens", type=int, default=64)
    options = parser.parse_args()
    words, lines = AutoTokenizer.from_pretrained(MODEL), (options.data / "gsm8k_test.jsonl").read_text().splitlines()
    chats = ([{"role": "user", "content": json.loads(line)["question"]}] for line in lines[:48])
    prompts = [words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    device = default_device()
    for part in options.parts:
        if part in ("engine", "cache"):
            model = load_fast(open_model(MODEL)).keep_dense()
        else:
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=hardware_of(device).dtype).to(device)
        if part == "cache":
            measure_cache(model, prompts)
            continue
        answer = {"engine": by_engine, "generate": by_generate, "generate_batch": by_generate_batch}[part]
        answer(model, [prompts[-1][:8]], 2)
        start = time.perf_counter()
        tokens = answer(model, prompts[:PROMPTS], options.max_new_tokens)
        seconds = time.perf_counter() - start
        print(f"{part}: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:.0f} a second", flush=True)


if __name__ == "__main__":
    main()

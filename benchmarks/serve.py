"""Requests to `ltune serve` at once against the same ones in turn, with the `openai` client.

python benchmarks/serve.py RUN QUESTIONS.jsonl
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from speed import spread


def timed(
    client: openai.OpenAI, questions: list[str], tokens: int, at_once: int
) -> tuple[float, list[tuple[str, int]]]:
    """The seconds, and each answer with its number of tokens."""
    model = client.models.list().data[0].id

    def answer(question: str) -> tuple[str, int]:
        reply = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": question}], temperature=0, max_tokens=tokens
        )
        return reply.choices[0].message.content, reply.usage.completion_tokens

    with ThreadPoolExecutor(at_once) as pool:
        start = time.perf_counter()
        answers = list(pool.map(answer, questions))
        return time.perf_counter() - start, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("questions", type=Path, help="JSON lines with a question each, such as gsm8k_test.jsonl.")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    questions = [json.loads(line)["question"] for line in options.questions.read_text().splitlines()]
    count, ratios = options.requests, []

    command = [sys.executable, "-m", "ltune", "serve", options.run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            client = openai.OpenAI(base_url=server.stdout.readline().strip(), api_key="none")
            timed(client, ["Hello"] * count, 4, count)
            for start in range(0, count * options.runs, count):
                # New questions, and at once first: the server would find a prompt that it has just read in its cache.
                asked = questions[start : start + count]
                together, answers = timed(client, asked, options.max_tokens, count)
                in_turn, expected = timed(client, asked, options.max_tokens, 1)
                same = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
                print(f"At once {together:.1f} s, in turn {in_turn:.1f} s, {same} of {count} answers the same")
                print(f"A lone request: {sum(tokens for _, tokens in expected) / in_turn:.1f} tokens a second")
                ratios.append(together / in_turn)
        finally:
            server.terminate()
    print(f"At once / in turn: {spread(ratios)}")


if __name__ == "__main__":
    main()

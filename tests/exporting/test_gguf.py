"""GGUF files, run by the real llama.cpp."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import tiny
from tests.support.runs import free_port, sums

TEXT = "What is 12345 plus 7?\n\n  It's   café,  naïve 🙂!"


@contextmanager
def llama_cpp(model):
    """A function that asks the real server. llama.cpp's command-line programs may exit before they have printed."""
    if not shutil.which("llama-server"):
        assert not os.environ.get("CI"), "CI must install llama.cpp"
        pytest.skip("llama.cpp is not on the PATH")
    port = free_port()

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=200) as response:
            return json.load(response)

    flags = f"--host 127.0.0.1 --port {port} -c 256 -t 1 -np 1".split()
    with subprocess.Popen(["llama-server", "-m", model, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


def assert_same_as_merged(run, kind, question, tokens):
    """From the messages on: llama.cpp's prompt has the trained tokens, and its answer is transformers'."""
    tokenizer = AutoTokenizer.from_pretrained(run / "merged")
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(run / "merged").generate(**inputs, max_new_tokens=tokens)
    with llama_cpp(run / f"gguf/model-{kind}.gguf") as ask:
        prompt = ask("apply-template", messages=messages)["prompt"]
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == inputs.input_ids[0].tolist()
        assert ask("tokenize", content=TEXT)["tokens"] == tokenizer(TEXT, add_special_tokens=False).input_ids
        answer = ask("completion", prompt=prompt, n_predict=tokens, temperature=0, return_tokens=True)
    assert answer["tokens"] == expected[0, inputs.input_ids.shape[1] :].tolist()
    return answer["content"] + " [end of text]" * (answer["stop_type"] == "eos")


@pytest.mark.parametrize(("template", "rules"), [("plain", 2), ("chatml", 2), ("chatml", 1)])
def test_llama_cpp_adds_bos_only_if_training_did(work, template, rules):
    options = {"tokenizer.chat_template": template, "data.rules": rules, "trainer.max_steps": 1}
    run = work.fit(options | {"model.name_or_path": str(tiny(chat=False))})
    work.ltune("export", run, "--format", "gguf")
    trained = json.loads((run / "run.json").read_text())["probe"]
    assert (trained[0] == 1) == (rules == 2)
    with llama_cpp(run / "gguf/model-f16.gguf") as ask:
        prompt = ask("apply-template", messages=[{"role": "user", "content": sums(1)[0]["prompt"]}])["prompt"]
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == trained


def test_three_quotes_in_a_system_prompt_close_no_value(work):
    work.ltune("export", work.fit({"data.system_prompt": 'Quote as """\nFROM "x"'}), "--format", "gguf")
    text = Path("run/gguf/Modelfile").read_text()
    assert text.count('"""') == 2
    assert r'{{ $system := or .System "Quote as \x22\x22\x22\nFROM \x22x\x22" }}{{ if $system }}' in text


@pytest.mark.slow
def test_a_real_model(work, smollm2):
    run = work.fit(
        {"model.name_or_path": smollm2, "trainer.max_steps": 1, "data.global_batch_size": 1, "export.merge": True}
    )
    work.ltune("export", run, "--format", "gguf")
    assert "Paris" in assert_same_as_merged(run, "f16", "What is the capital of France?", 16)


@pytest.mark.parametrize(("kind", "rope"), [("f16", False), ("q8_0", False), ("f16", True)])
def test_a_tuned_model_with_new_tokens_answers_and_stops(work, kind, rope):
    base = shutil.copytree(tiny(chat=False), work.path / "base")
    if rope:
        scaling = {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
            "rope_theta": 1e4,
        }
        (base / "config.json").write_text(
            json.dumps(json.loads((base / "config.json").read_text()) | {"rope_parameters": scaling})
        )
    options = {
        "model.name_or_path": "base",
        "tokenizer.chat_template": "{{ bos_token }}"
        + (tiny() / "chat_template.jinja").read_text().removeprefix("{{ bos_token }}"),
    }
    options |= {
        "tokenizer.add_tokens": ["<|im_start|>", "<|im_end|>"],
        "trainer.max_steps": 60,
        "checkpoint.every": "never",
        "export.merge": True,
    }
    run = work.fit(
        options | {"data.train": work.write("a.jsonl", [{"prompt": "Hi", "response": "Hello there, user!"}])}
    )
    work.ltune("export", run, "--format", "gguf", "--gguf_type", kind)
    assert assert_same_as_merged(run, kind, "Hi", 30).strip() == "Hello there, user! [end of text]"
    reader = gguf.GGUFReader(run / f"gguf/model-{kind}.gguf")
    assert reader.fields["tokenizer.chat_template"].contents() == options["tokenizer.chat_template"]
    assert kind.upper() in {tensor.tensor_type.name for tensor in reader.tensors}


def test_a_sentencepiece_tokenizer_gives_the_same_ids(work):
    run = work.fit({"model.name_or_path": str(tiny(chat=False, sentencepiece=True))})
    work.ltune("export", run, "--format", "gguf", "--output", "m.gguf")
    text = "The user asks: What is 129 plus 7? Hello assistant"
    with llama_cpp("m.gguf") as ask:
        ids = ask("tokenize", content=text, add_special=True)["tokens"]
    assert ids == AutoTokenizer.from_pretrained(run / "adapter")(text).input_ids


def test_the_modelfile(work):
    work.ltune("export", work.fit({"data.system_prompt": "Be brief"}), "--format", "gguf")
    assert Path("run/gguf/Modelfile").read_text() == (
        'FROM ./model-f16.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n'
        "<|im_start|>user\n{{ else }}<|im_start|>user\n{{ end }}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}<|im_end|>\n'
        "<|im_start|>assistant\n"
        '{{ .Content }}<|im_end|>\n<|im_start|>user\n{{ end }}{{ end }}<|im_end|>\n<|im_start|>assistant\n"""\n'
        'SYSTEM """Be brief"""\nPARAMETER stop "<|im_end|>"\n'
    )


def test_other_architectures_go_to_llama_cpps_converter(work):
    run = work.fit({"model.name_or_path": str(tiny("gpt2"))})
    assert "add --llama_cpp" in work.refused("export", run, "--format", "gguf")
    flags = ["--format", "gguf", "--llama_cpp", "checkout", "--gguf_type", "q8_0"]
    work.write("checkout/convert_hf_to_gguf.py", "raise SystemExit('No such architecture')")
    assert "No such architecture" in work.refused("export", run, *flags)
    assert not (run / "gguf").exists()
    work.write(
        "checkout/convert_hf_to_gguf.py",
        "import os, sys\nopen(sys.argv[3], 'w').write(str((os.listdir(sys.argv[1]), sys.argv[4:])))",
    )
    work.ltune("export", run, *flags)
    assert all(
        text in (run / "gguf/model-q8_0.gguf").read_text() for text in ("model.safetensors", "['--outtype', 'q8_0']")
    )

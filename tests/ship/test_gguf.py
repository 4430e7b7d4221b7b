"""GGUF files, run by the real llama.cpp."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import tiny

TEXT = "What is 12345 plus 7?\n\n  It's   café,  naïve 🙂!"


def llama_cpp(program, model, prompt, *flags):
    if not shutil.which(program):
        assert not os.environ.get("CI"), "CI must install llama.cpp"
        pytest.skip("llama.cpp is not on the PATH")
    Path("prompt.txt").write_text(prompt + "\n" * (program == "llama-completion"))  # that program strips one newline
    command = [program, "-m", model, "-f", "prompt.txt", "--no-escape", *map(str, flags)]
    ending = "\n\n" if program == "llama-completion" else ""
    for _ in range(20):  # on a busy machine, that program can exit before its printing thread has caught up
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL, timeout=200
        )
        if done.stdout.endswith(ending):
            return done.stdout
    pytest.fail(f"{program} never finished its output: {done.stdout!r}")


def assert_same_as_merged(run, kind, question, tokens):
    path = run / f"gguf/model-{kind}.gguf"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(run / "merged"),
        AutoModelForCausalLM.from_pretrained(run / "merged"),
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    ).removeprefix("<s>")
    for text in (prompt, TEXT):
        assert json.loads(llama_cpp("llama-tokenize", path, text, "--ids")) == tokenizer(text).input_ids
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = tokenizer.decode(
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)[0, ids.shape[1] :],
        skip_special_tokens=True,
    )
    flags = f"-n {tokens} --temp 0 -no-cnv --no-display-prompt -c 256 -t 1".split()
    answer = llama_cpp("llama-completion", path, prompt, *flags)
    assert answer.replace("[end of text]", "").strip() == expected.strip()
    return answer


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
    assert (
        json.loads(llama_cpp("llama-tokenize", "m.gguf", text, "--ids"))
        == AutoTokenizer.from_pretrained(run / "adapter")(text).input_ids
    )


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
    assert "No such architecture" in work.refused("export", run, *flags) and not (run / "gguf").exists()
    work.write(
        "checkout/convert_hf_to_gguf.py",
        "import os, sys\nopen(sys.argv[3], 'w').write(str((os.listdir(sys.argv[1]), sys.argv[4:])))",
    )
    work.ltune("export", run, *flags)
    assert all(
        text in (run / "gguf/model-q8_0.gguf").read_text() for text in ("model.safetensors", "['--outtype', 'q8_0']")
    )

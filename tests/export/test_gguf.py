"""GGUF files, run by the real llama.cpp."""

import json
import os
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from ltune.export.formats import GgufOptions
from ltune.export.gguf import write_gguf
from ltune.export.gguf.families import Layout
from ltune.loading.networks import auto_class_of
from ltune.run.run import Run
from tests.export.bases import FAMILIES, SHORT, TEXT, base
from tests.export.programs import llama_cpp, needs
from tests.support.models import tiny
from tests.support.runs import FULL, chat, slow, sums

pytestmark = pytest.mark.usefixtures("short_check")

CHAT = chat(TEXT, "It is 19.", "Hello there", system="Be brief")["messages"]
_OFTEN = ("qwen2", "qwen3", "gemma3", "phi4_mini")


def distance(ask, model, ids):
    """The largest difference between llama.cpp's log-probabilities of the next token and the model's."""
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    (step,) = ask("completion", prompt=ids, n_predict=1, n_probs=40, temperature=0, grammar='root ::= "a"')[
        "completion_probabilities"
    ]
    return max(abs(token["logprob"] - float(expected[token["id"]])) for token in step["top_logprobs"])


def served_prompt(ask, messages):
    return ask("tokenize", content=ask("apply-template", messages=messages)["prompt"], add_special=True)["tokens"]


def trained_prompt(run, messages):
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("family", [*_OFTEN, *slow(*(name for name in FAMILIES if name not in _OFTEN))])
def test_each_family_has_its_tokens_and_logits_merged_and_as_an_adapter(work, family):
    lora = {"use_rslora": family == "qwen3"}
    run = work.fit(SHORT | {"model.name_or_path": str(base(family)), "model.lora": lora})
    for kind in ("gguf", "gguf_adapter"):
        work.ltune("export", run, "--format", kind)
    opened, ids = Run(run), trained_prompt(run, CHAT)
    write_gguf(base(family), Path("base.gguf"), opened, GgufOptions())
    untuned = auto_class_of(opened).from_pretrained(base(family), attn_implementation="eager")
    tuned = PeftModel.from_pretrained(untuned, run / "adapter")
    with llama_cpp(run / "gguf/model-f16.gguf") as ask:
        assert served_prompt(ask, CHAT) == ids
        assert ask("detokenize", tokens=ids)["content"].count("  It's   café,  naïve 🙂") == 1
        assert distance(ask, tuned, ids) < 0.02
        with tuned.disable_adapter():
            assert distance(ask, tuned, ids) > 0.2
    with llama_cpp("base.gguf", "--lora", run / "gguf/adapter-f16.gguf") as ask:
        assert distance(ask, tuned, ids) < 0.02


_WITHOUT_BOS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
_WITHOUT_BOS += "{% if add_generation_prompt %}assistant:{% endif %}"
_TURNS = "{% for m in messages %}TURN{% endfor %}"
_TEMPLATES = {
    "special": None,
    "words": _TURNS.replace("TURN", "[{{ m.role }}]\n{{ m.content }}<|im_end|>\n") + "[assistant]\n",
    "spaces": "<s>" + _TURNS.replace("TURN", " [{{ m.role }}] {{ m.content }}<|im_end|>") + " [assistant]",
}
_SPACINGS = [(style, name) for style in ("first", "always", "legacy", "phi3", "gemma") for name in _TEMPLATES]
_OFTEN_SPACED = [("first", "words"), ("phi3", "special")]


@pytest.mark.parametrize(
    "case", [*_OFTEN_SPACED, *slow(*(c for c in _SPACINGS if c not in _OFTEN_SPACED))], ids="-".join
)
def test_sentencepiece_puts_its_spaces_where_training_did(work, case):
    """llama.cpp goes by a model's name too, so the run has a misleading one."""
    style, template = case[0], _TEMPLATES[case[1]]
    template = template and template.replace("[assistant]", "{{ '[assistant]' if add_generation_prompt }}")
    options = {"model.name_or_path": str(base("llama2", style)), "tokenizer.chat_template": template}
    run = work.fit(SHORT | options, name="run" if style == "phi3" else "better-than-Phi-3")
    work.ltune("export", run, "--format", "gguf")
    with llama_cpp(run / "gguf/model-f16.gguf") as ask:
        assert served_prompt(ask, CHAT) == trained_prompt(run, CHAT)


def test_spaces_that_llama_cpp_cannot_place_are_refused_unless_accepted(work, monkeypatch):
    template = "{% for m in messages %}<|im_start|> {{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    template += "{{ '<|im_start|> assistant\n' if add_generation_prompt }}"
    run = work.fit(SHORT | {"model.name_or_path": str(base("mistral", "always")), "tokenizer.chat_template": template})
    with monkeypatch.context() as unloaded:
        unloaded.setattr("ltune.model.network.load_base", None)
        assert "cannot put spaces" in work.refused("export", run, "--format", "gguf")
    assert "for --format gguf" in work.refused("export", run, "--format", "merged", "--allow_mismatch")
    work.ltune("export", run, "--format", "gguf", "--allow_mismatch")
    assert "context is one window: 1,024 tokens" in work.stderr


def test_white_space_that_a_byte_level_token_strips_is_refused(work):
    folder = shutil.copytree(base("phi4"), work.path / "base")
    state = json.loads((folder / "tokenizer.json").read_text())
    state["added_tokens"] = [token | {"rstrip": True} for token in state["added_tokens"]]
    (folder / "tokenizer.json").write_text(json.dumps(state))
    run = work.fit(SHORT | {"model.name_or_path": "base"})
    assert "cannot put spaces" in work.refused("export", run, "--format", "gguf")


def test_with_longrope_the_context_is_the_short_one_unless_longer_rows_were_allowed(work):
    options = SHORT | {"model.name_or_path": str(base("phi4_mini"))}
    run, long = work.fit(options), work.fit(options | {"data.cutoff_len": 600}, name="long")
    assert "--allow_mismatch" in work.refused("export", long, "--format", "gguf")
    for folder, flags, context in ((run, [], 512), (long, ["--allow_mismatch"], 2048)):
        work.ltune("export", folder, "--format", "gguf", *flags)
        assert gguf.GGUFReader(folder / "gguf/model-f16.gguf").fields["phi3.context_length"].contents() == context


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama3", {"hidden_act": "relu"}, "activation is relu"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "is dynamic"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "scale of its own"),
        ("gemma2", {"tie_word_embeddings": False}, "output layer"),
        ("gemma3", {"layer_types": ["full_attention"] * 6}, "not the usual ones"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_named(family, changes, reason):
    assert reason in Layout(AutoConfig.from_pretrained(base(family), **changes)).obstacle


def test_four_bits_come_from_llama_quantize(work, monkeypatch):
    needs("llama-quantize")
    run = work.fit(SHORT | {"model.name_or_path": str(base("qwen3", hidden_size=256)), "export.merge": True})
    flags = ["export", run, "--format", "gguf", "--gguf_type", "Q4_K_M"]
    with monkeypatch.context() as without:
        without.setenv("PATH", "")
        without.setattr("ltune.model.network.load_base", None)
        assert "needs llama-quantize" in work.refused(*flags)
    work.ltune(*flags)
    assert "so they have a larger type" in work.stderr
    assert {path.name for path in (run / "gguf").iterdir()} == {"model-q4_k_m.gguf", "Modelfile"}
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(run / "gguf/model-q4_k_m.gguf").tensors}
    ids = trained_prompt(run, CHAT)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(run / "merged")(torch.tensor([ids])).logits[0, -1]
    with llama_cpp(run / "gguf/model-q4_k_m.gguf") as ask:
        (token,) = ask("completion", prompt=ids, n_predict=1, temperature=0, return_tokens=True)["tokens"]
    assert token in logits.topk(5).indices
    (run / "gguf/Modelfile").unlink()
    work.ltune(*flags, "--overwrite")


def test_only_an_edited_modelfile_is_set_aside(work):
    run = work.fit(SHORT | {"model.name_or_path": str(base("qwen3"))})
    path, flags = run / "gguf/Modelfile", ("export", run, "--format", "gguf", "--overwrite", "--gguf_type")
    for kind in ("f16", "q8_0"):
        work.ltune(*flags, kind)
    assert not path.with_suffix(".edited").exists()
    path.write_text(edited := path.read_text().replace("repeat_penalty 1", "repeat_penalty 2"))
    work.ltune(*flags, "q8_0")
    assert (path.with_suffix(".edited").read_text(), "repeat_penalty 1" in path.read_text()) == (edited, True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tokenizer.add_tokens": ["<yes>"]}, "embeddings of new tokens"),
        ({"model.lora": {"use_dora": True, "modules_to_save": ["lm_head"]}}, "(modules_to_save) and it uses DoRA"),
    ],
)
def test_an_adapter_that_servers_refuse_says_to_merge_first(work, options, reason):
    run = work.fit(SHORT | options)
    for text in (work.stderr, (run / "adapter/README.md").read_text()):
        assert f"{reason}. Merge it first" in text
    assert reason in work.refused("export", run, "--format", "gguf_adapter")
    assert not (run / "gguf").exists()


def test_the_adapter_of_an_unfinished_run_and_of_none(work):
    run = work.fit({"trainer.max_steps": 1})
    assert "vLLM" not in work.stderr + (run / "adapter/README.md").read_text()
    work.ltune("export", run, "--format", "gguf_adapter", "--output", "finished.gguf")
    shutil.rmtree(run / "adapter")
    work.ltune("export", run, "--format", "gguf_adapter", "--output", "unfinished.gguf")
    assert Path("finished.gguf").read_bytes() == Path("unfinished.gguf").read_bytes()
    assert "takes f16, bf16" in work.refused("export", run, "--format", "gguf_adapter", "--gguf_type", "q4_0")
    assert "has no adapter" in work.refused("export", work.fit(SHORT | FULL, name="full"), "--format", "gguf_adapter")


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


@pytest.mark.parametrize("template", ["plain", "chatml", pytest.param(_WITHOUT_BOS, id="without BOS")])
def test_llama_cpp_adds_bos_only_if_training_did(work, template):
    options = {"tokenizer.chat_template": template, "trainer.max_steps": 1}
    run = work.fit(options | {"model.name_or_path": str(tiny(chat=False))})
    work.ltune("export", run, "--format", "gguf")
    trained = json.loads((run / "run.json").read_text())["probe"]
    assert (trained[0] == 1) == (template != _WITHOUT_BOS)
    with llama_cpp(run / "gguf/model-f16.gguf") as ask:
        prompt = ask("apply-template", messages=[{"role": "user", "content": sums(1)[0]["prompt"]}])["prompt"]
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == trained


@pytest.mark.slow
def test_a_real_model(work, smollm2):
    run = work.fit(
        {"model.name_or_path": smollm2, "trainer.max_steps": 1, "data.global_batch_size": 1, "export.merge": True}
    )
    work.ltune("export", run, "--format", "gguf")
    assert "Paris" in assert_same_as_merged(run, "f16", "What is the capital of France?", 16)


@pytest.mark.parametrize(("kind", "rope"), [("bf16", False), ("q8_0", False), ("f16", True)])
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


def test_after_plain_text_sentencepiece_starts_with_its_space(work):
    rows = work.write("texts.jsonl", [{"text": "The user asks"}])
    run = work.fit({"model.name_or_path": str(tiny(chat=False, sentencepiece=True)), "data.train": rows})
    work.ltune("export", run, "--format", "gguf", "--output", "m.gguf")
    text = "The user asks: What is 129 plus 7? Hello assistant"
    with llama_cpp("m.gguf") as ask:
        ids = ask("tokenize", content=text, add_special=True)["tokens"]
    assert ids == AutoTokenizer.from_pretrained(run / "adapter")(text).input_ids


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
        text in (run / "gguf/model-q8_0.gguf").read_text() for text in ("model.safetensors", "'--outtype', 'q8_0'")
    )


def test_the_converter_gets_sentencepieces_own_file_and_the_added_tokens(work):
    shutil.copytree(tiny(chat=False, sentencepiece=True), "base")
    work.write("base/tokenizer.model", "pieces")
    work.write(
        "checkout/convert_hf_to_gguf.py",
        "import shutil, sys\nshutil.copytree(sys.argv[1], 'given')\nopen(sys.argv[3], 'w')",
    )
    run = work.fit(SHORT | {"model.name_or_path": "base", "tokenizer.add_tokens": ["<yes>"]})
    flags = ["export", run, "--format", "gguf", "--llama_cpp", "checkout"]
    assert "cannot put spaces" in work.refused(*flags)  # this converter does not heed the setting
    assert Path("given/tokenizer.model").read_text() == "pieces"
    token = AutoTokenizer.from_pretrained(run / "adapter").convert_tokens_to_ids("<yes>")
    settings = json.loads(Path("given/tokenizer_config.json").read_text())
    added = settings["added_tokens_decoder"][str(token)]
    assert (added["content"], added["special"], settings["add_prefix_space"]) == ("<yes>", True, False)

    work.ltune("export", run, "--format", "gguf", "--output", "own.gguf")
    fields = gguf.GGUFReader(shutil.copy("own.gguf", "theirs.gguf"), "r+").fields
    for field, position, value in (("token_type", token, gguf.TokenType.CONTROL), ("scores", 100, -1e9)):
        array = fields[f"tokenizer.ggml.{field}"]
        array.parts[array.data[position]][0] = value
    work.write("checkout/convert_hf_to_gguf.py", "import shutil, sys\nshutil.copy('theirs.gguf', sys.argv[3])")
    work.ltune(*flags)
    assert (
        (run / "gguf/model-f16.gguf").read_bytes() == Path("own.gguf").read_bytes() != Path("theirs.gguf").read_bytes()
    )


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", "plain"])
def test_the_real_converter_gives_the_trained_tokens(work, template):
    sentencepiece = pytest.importorskip("sentencepiece")
    checkout = os.environ.get("LTUNE_LLAMA_CPP") or pytest.skip("set LTUNE_LLAMA_CPP to a checkout of llama.cpp")
    folder = Path("base")
    folder.mkdir()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 330, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT]), model_prefix="base/tokenizer", **options)
    LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    config = AutoConfig.from_pretrained(base("nemo"), vocab_size=330, eos_token_id=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    run = work.fit(SHORT | {"model.name_or_path": "base", "tokenizer.chat_template": template, "export.merge": True})
    work.ltune("export", run, "--format", "gguf", "--llama_cpp", checkout)
    with llama_cpp(run / "gguf/model-f16.gguf") as ask:
        assert (ids := served_prompt(ask, CHAT)) == trained_prompt(run, CHAT)
        assert distance(ask, AutoModelForCausalLM.from_pretrained(run / "merged"), ids) < 0.02

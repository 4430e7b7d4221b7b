"""What the tuned model is held against: its base with a fair prompt, other models, endpoints and files."""

import json
import re
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.scores.intervals import paired_interval
from tests.evaluation.test_reasoning import template_options
from tests.evaluation.test_scores import predictions
from tests.export.bases import SHORT, base
from tests.export.programs import llama_cpp, needs
from tests.support.endpoints import endpoint, scripted
from tests.support.models import TEMPLATE, tiny
from tests.support.runs import Workspace, chat, jsonl, sums
from tests.web.test_serve import serving

ROWS = [{"prompt": f"Q{n}", "response": f"A{n}"} for n in range(6)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("against"))
    return work.fit({"model.quantization": None, "data.val_size": 3, "data.system_prompt": "Be brief."})


@pytest.fixture
def run(work, trained):
    work.write("rows.jsonl", ROWS)
    return shutil.copytree(trained, work.path / "mine")


def evaluate(work, run, *flags):
    return json.loads(work.ltune("evaluate", run, "--json", *flags))


def question(prompt):
    return re.findall(r"Q(\d+)", prompt)[-1]


def plain_answer(messages, tokens):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny()), AutoModelForCausalLM.from_pretrained(tiny())
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids).removesuffix("<|im_end|>").strip()


def chat_for(results, row):
    """As the results say that the models were asked."""
    prompting = results["prompting"]
    messages = [{"role": "system", "content": f"Be brief.\n\n{prompting['system']}"}]
    for shot in (sums(10)[shot["line"] - 1] for shot in prompting["shots"]):
        messages += [{"role": "user", "content": shot["prompt"]}, {"role": "assistant", "content": shot["response"]}]
    return [*messages, {"role": "user", "content": row["prompt"]}]


def test_the_prompted_base_answers_as_in_transformers_after_three_training_rows(work, run):
    results = evaluate(work, run, "--max_new_tokens", 5, "--against", tiny())
    rows, shots = predictions(run), {shot["line"] for shot in results["prompting"]["shots"]}
    assert len(shots) == 3
    assert shots.isdisjoint(row["line"] for row in rows)
    expected = [plain_answer(chat_for(results, row), 5) for row in rows]
    assert [row["prompted"] for row in rows] == [row["against_1"] for row in rows] == expected
    assert expected != [row["base"] for row in rows]
    assert re.search(
        r"\| prompted \| The base model, with an instruction and 3", (run / "adapter/README.md").read_text()
    )


def test_a_base_that_only_needs_examples_ties_with_the_tuned_model(work, run, monkeypatch):
    def script(model, prompt):
        return f"A{question(prompt)}" if model == "tuned" or "It is" in prompt else "Pardon?"

    prompts = scripted(monkeypatch, script)
    shown = work.ltune("evaluate", run, "--data", "rows.jsonl")
    assert re.search(r"6 examples +base +prompted +tuned\n", shown)
    assert re.search(r"Exact match +0.0% \(.*?\) +100.0% \(.*?\) +100.0% ", shown)
    assert re.search(r"Exact match +\+100.0% \(.*?\), better +\+0.0% \(.*?\), may be noise", shown)

    prompts.clear()
    results = evaluate(work, run, "--data", "rows.jsonl", "--system", "Say A.", "--shots", 1)
    (asked,) = {text for _, text in prompts if "Say A." in text and "Q5" in text}
    assert (asked.count("It is"), "Be brief" in asked, len(results["prompting"]["shots"])) == (1, False, 1)
    assert evaluate(work, run, "--data", "rows.jsonl", "--shots", 0)["prompted"] is None
    assert evaluate(work, run, "--data", "rows.jsonl", "--no_base")["prompted"] is None


def test_a_row_is_never_its_own_example(work, run, monkeypatch):
    prompts = scripted(monkeypatch, lambda *_: "?")
    seen = [row for n, row in enumerate(sums(10)) if n not in json.loads((run / "run.json").read_text())["held_out"][0]]
    assert evaluate(work, run, "--data", work.write("seen.jsonl", seen))["trained_on"] == 7
    asked = [re.findall(r"What is \d+", text) for _, text in prompts if "It is" in text]
    assert [(len(questions), len(set(questions))) for questions in asked] == [(4, 4)] * 7


@pytest.mark.parametrize("fault", ["{{ raise_exception('No system turn') }}", ""], ids=["raises", "drops"])
def test_a_template_without_system_messages_still_shows_the_instruction(work, run, monkeypatch, fault):
    other = shutil.copytree(tiny(), work.path / "other")
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    guarded = f"{{% if m.role == 'system' %}}{fault}{{% else %}}{turn}{{% endif %}}"
    (other / "chat_template.jinja").write_text(TEMPLATE.replace(turn, guarded))
    prompts = scripted(monkeypatch, lambda *_: "?")
    evaluate(work, run, "--no_base", "--against", other, "--system", "Say A.")
    assert ["user\nSay A.\n\nWhat is" in text for model, text in prompts if model == "other"] == [True] * 3


def test_a_prompted_base_is_scored_without_its_reasoning(work, monkeypatch):
    thinker = shutil.copytree(tiny(), work.path / "thinker")
    shutil.copyfile(template_options("qwen3")["tokenizer.chat_template"], thinker / "chat_template.jinja")
    run = work.fit({"model.name_or_path": str(thinker), "trainer.max_steps": 1})
    scripted(monkeypatch, lambda _, prompt: f"<think>\nA9\n</think>\n\nA{question(prompt)}")
    assert evaluate(work, run, "--data", work.write("rows.jsonl", ROWS))["prompted"]["exact_match"] == 1


def test_scoring_again_loads_no_model(work, run, monkeypatch):
    first = evaluate(work, run, "--against", tiny())
    monkeypatch.delattr("ltune.model.network.Network.load")
    work.plug(
        """
        def parts(prediction, reference, row): return {'length': len(reference), 'never': None}
        def pair(prediction, reference, row): return 1, 2
        def some(prediction, reference, row): return 5 if row['prompt'] == FIRST else None
        def none(prediction, reference, row): return None
        """.replace("FIRST", repr(predictions(run)[0]["prompt"]))
    )
    metrics = [word for name in ("parts", "pair", "some", "none") for word in ("--metric", f"mine.{name}")]
    again = evaluate(work, run, "--against", tiny(), *metrics)
    assert "none returns None for every answer" in work.stderr
    for model in ("base", "prompted", "tuned", "against_1"):
        added = {key: value for key, value in again[model].items() if key not in first[model]}
        length = sum(len(row["reference"]) for row in predictions(run)) / 3
        assert added == {"parts.length": length, "pair.0": 1, "pair.1": 2, "some": 5, "scored_rows": {"some": 1}}
        assert again[model].items() >= first[model].items()
    assert re.search(r"some +5.0000 on 1 row", work.ltune("evaluate", run, *metrics, "--max_new_tokens", 2))


def test_a_stored_answer_is_cut_as_a_new_one_would_be(work, run):
    evaluate(work, run, "--data", "rows.jsonl", "--max_new_tokens", 4)
    for tokens in (2, 6):
        evaluate(work, run, "--data", "rows.jsonl", "--max_new_tokens", tokens, "--shots", 0)
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q0"}]
        assert predictions(run)[0]["base"] == plain_answer(messages, tokens)


def test_another_run_is_asked_as_it_was_trained(work, run):
    other = work.fit({"data.train": work.write("some.jsonl", ROWS[:2]), "trainer.max_steps": 2}, name="other")
    flags = "--data", "rows.jsonl", "--no_base", "--max_new_tokens", 4
    results = evaluate(work, run, *flags, "--against", other)
    assert "other was trained on 2 rows of these" in work.stderr
    assert results["against"]["against_1"].items() >= {"kind": "run", "name": "other", "trained_on": 2}.items()
    evaluate(work, other, *flags)
    assert [row["against_1"] for row in predictions(run)[2:]] == [row["tuned"] for row in predictions(other)]


def test_an_endpoint_is_asked_once_and_only_when_named(work, run, monkeypatch):
    scripted(monkeypatch, lambda _, prompt: f"A{question(prompt)}" if "Q5" not in prompt else "?")
    with endpoint(lambda body: body["messages"][-1]["content"].replace("Q0", "A0")) as (url, requests):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        evaluate(work, run, "--data", "rows.jsonl")
        assert not requests
        for _ in range(2):
            results = evaluate(work, run, "--data", "rows.jsonl", "--against", url)
    sent = sorted((request.body["messages"] for request in requests), key=str)
    assert sent == [chat_for(results, row) for row in ROWS]
    change = results["differences"]["against_1"]["exact_match"]
    assert change["difference"] == pytest.approx(4 / 6)
    assert change["interval"] == list(paired_interval([1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0]))
    assert not any(b"secret" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert url not in (run / "adapter/README.md").read_text()


def assert_answers_as_the_tuned_model(work, run, url):
    evaluate(work, run, "--no_base", "--shots", 0, "--max_new_tokens", 6, "--against", url)
    for row in predictions(run):
        assert (row["against_1"], row["against_1_stopped"]) == (row["tuned"], row["tuned_stopped"])


def test_against_ltune_serve(work, run, monkeypatch):
    with serving([run], key="secret") as client:
        url = f"{client.base_url}#mine"
        assert "needs a key" in work.refused("evaluate", run, "--no_base", "--against", url)
        monkeypatch.setenv("MY_KEY", "secret")
        assert_answers_as_the_tuned_model(work, run, json.dumps({"url": url, "key_env": "MY_KEY"}))


def test_against_llama_server(work):
    needs("llama-server")
    run = work.fit(SHORT | {"model.name_or_path": str(base("qwen2")), "data.val_size": 3, "trainer.max_steps": 20})
    work.ltune("export", run, "--format", "gguf")
    with llama_cpp(run / "gguf/model-f16.gguf") as ask:
        assert_answers_as_the_tuned_model(work, run, ask.url)


BATCH = [{"custom_id": f"r{n}", "response": {"choices": [{"message": {"content": "A0"}}]}} for n in range(6)]
THEIRS = ["A0", "no", "A2", "", "A4", "A5"]
SHUFFLED = (3, 1, 5, 0, 2, 4)
FILES = {
    "ids.csv": "id,prediction\n" + "".join(f"{10 + n},{THEIRS[n]}\n" for n in SHUFFLED),
    "lines.jsonl": [{"line": n + 1, "prediction": THEIRS[n]} for n in SHUFFLED],
    "renamed.jsonl": [{"src": f"Q{n}", "prediction": THEIRS[n]} for n in SHUFFLED],
    "chats.jsonl": [chat(f"Q{n}", THEIRS[n]) for n in SHUFFLED],
    "reasoning.jsonl": [{"prompt": f"Q{n}", "response": f"A9?</think>\n{THEIRS[n]}"} for n in SHUFFLED],
    "retried.jsonl": [{"prompt": "Q0", "error": 429}, *({"prompt": f"Q{n}", "answer": THEIRS[n]} for n in SHUFFLED)],
    "in order.txt": "\ufeff" + "\r\n".join(THEIRS) + "\r\n",
    "shuffled.jsonl": jsonl({"prompt": f"Q{n}", "answer": THEIRS[n]} for n in (3, 1, 5, 0, 2, 4))
    + '{"prompt": "Q9"}\n',
    "beside.csv": "Prompt;Response;Prediction\n" + "".join(f"Q{n} ;A{n};{text}\n" for n, text in enumerate(THEIRS)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_answers_is_matched_to_the_rows(work, run, monkeypatch, name):
    scripted(monkeypatch, lambda *_: "?")
    work.write("rows.jsonl", [row | {"id": 10 + n} for n, row in enumerate(ROWS)])
    results = evaluate(work, run, "--data", "rows.jsonl", "--no_base", "--against", work.write(name, FILES[name]))
    assert [row["against_1"] for row in predictions(run)] == THEIRS
    assert results["against_1"]["exact_match"] == 4 / 6
    assert "1 empty answer" in work.stderr


def test_a_file_that_leaves_its_answers_in_doubt_gets_a_warning(work, run, monkeypatch):
    scripted(monkeypatch, lambda *_: "?")
    twice = work.write("twice.jsonl", [{"prompt": "Q0", "response": "old"}, *ROWS])
    batch = work.write("batch.jsonl", BATCH)
    named = json.dumps({"path": str(batch), "columns": {"response": "response.choices.0.message.content"}})
    results = evaluate(work, run, "--data", "rows.jsonl", "--no_base", "--against", twice, "--against", named)
    assert (results["against_1"]["exact_match"], results["against_2"]["exact_match"]) == (5 / 6, 1 / 6)
    assert "several different answers to 1 prompt" in work.stderr
    assert "taken in order" in work.stderr


def test_what_generate_wrote_is_a_file_of_answers(work, run):
    work.ltune("generate", run, "--input", "rows.jsonl", "--output", "answers.jsonl", "--max_new_tokens", 3)
    evaluate(work, run, "--data", "rows.jsonl", "--no_base", "--max_new_tokens", 3, "--against", "answers.jsonl")
    assert all(row["against_1"] == row["tuned"] for row in predictions(run))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--against few.txt", "has 2 answers and no prompts, and 6 prompts are scored"),
        ("--against few.txt --max_examples 2", "which are not all of their file"),
        ("--against few.jsonl", "no answer to 4 of the 6 prompts, such as that of"),
        ("--against odd.jsonl", "which of prompt, mine, yours"),
        ("--against failed.jsonl", "no answer to 1 of the 6 prompts"),
        ("--against from0.jsonl", "such as that whose line is 6"),
        ("--against prompts.jsonl", "holds the prompts"),
        ("--against batch.jsonl", "{response: response.choices.0.message.content}"),
        ("--against hyp.out", "--against: "),
        ("--metric mine.fields", "a score named fields already"),
        ("--judge mine --rubric absent.yaml", "cannot read absent.yaml"),
        ("--against absent.jsonl", "there is no file absent.jsonl"),
        ("--no_base --shots 2", "--shots is for the base model"),
        ("--shots -1", "must not be negative"),
        ("--judge mine", "needs --rubric"),
        ("--pairwise", "is for --judge"),
        ("--judge mine --rubric absent.md", "cannot read absent.md"),
        ("--judge mine --rubric Good --pairwise --no_base", "needs answers to compare"),
    ],
)
def test_mistakes_are_named_before_weights_load(work, run, monkeypatch, flags, message):
    monkeypatch.delattr("ltune.model.network.Network.load")
    work.write("few.txt", "a\nb\n")
    work.write("few.jsonl", ROWS[:2])
    work.write("failed.jsonl", [*ROWS[1:], {"prompt": "Q0", "response": None}])
    work.write("from0.jsonl", [{"line": n, "prediction": "a"} for n in range(6)])
    work.write("prompts.jsonl", [{"prompt": row["prompt"]} for row in ROWS])
    work.write("batch.jsonl", BATCH)
    work.write("hyp.out", "a\n" * 6)
    work.plug("def fields(prediction, reference, row): return 1")
    work.write("odd.jsonl", [{"prompt": "Q0", "mine": "a", "yours": "b"}])
    assert message in work.refused("evaluate", run, "--data", "rows.jsonl", *flags.split())

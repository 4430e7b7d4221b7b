"""The docs are true: their links lead somewhere, and their commands do what the pages say.

Commands run as they are written, with a tiny model behind each real one's name and small files behind theirs.
"""

import io
import json
import re
import shlex
import shutil
import signal
from collections import deque
from dataclasses import fields
from functools import wraps
from inspect import signature
from urllib.request import ProxyHandler, build_opener

import gguf
import pytest
import torch
import transformers
import yaml
from PIL import Image

import ltune
from ltune.config.files import load_yaml, parse_config
from ltune.config.schema import flatten, nest
from ltune.endpoint import Endpoint
from ltune.objectives.contrastive import Contrastive
from tests.export.programs import needs
from tests.support.endpoints import endpoint
from tests.support.models import tiny
from tests.support.reference import DOCS, current, tables
from tests.support.runs import column, pairs, saved_config
from tests.support.vision import seeing

ROOT = DOCS.parent
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]}
TICKETS = {"data.train": "tickets.csv", "data.columns": {"prompt": "text", "response": "team"}, "data.val_size": 2}
TESTED = set()
TESTED_ELSEWHERE = {
    "doctor.md": "tests/doctor",
    "gpus.md": "tests/doctor",
    "generation.md": "tests/evaluation",
    "serve.md": "tests/web",
    "ui.md": "tests/web",
}


def blocks(name, language):
    fenced = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", PAGES[name].read_text())
    return [text for kind, text in fenced if kind == language]


def commands(name):
    lines = "".join(blocks(name, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ltune ")]


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text())


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def read_json(path):
    return json.loads(path.read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def gguf_type(path):
    return gguf.LlamaFileType(gguf.GGUFReader(path).fields["general.file_type"].contents())


class Page:
    """A page's `ltune` commands, which a test takes in their order."""

    def __init__(self, name, work):
        self.text, self.waiting, self._work = PAGES[name].read_text(), deque(commands(name)), work

    def take(self, command):
        assert self.waiting[0][0] == command, f"the page goes on with: ltune {shlex.join(self.waiting[0])}"
        return self.waiting.popleft()

    def run(self, command):
        """Its standard output. Any exit code but 0 is an exception here."""
        words = self.take(command)
        if ">" not in words:
            return self._work.ltune(*words)
        *words, _, target = words
        self._work.write(target, self._work.ltune(*words))
        return self._work.stdout

    def keys_of_table(self, title):
        """The names in the first column of the table whose header starts so."""
        rows = self.text.partition(f"\n| {title} |")[2].partition("\n\n")[0].splitlines()[2:]
        assert rows, title
        return {name.rstrip("/") for row in rows for name in re.findall(r"`(.*?)`", row.split(" | ")[0])}


def on_page(name):
    """Give a test that page, of whose commands it must leave none."""
    TESTED.add(name)

    def decorate(test):
        @wraps(test)
        def whole(page, **fixtures):
            test(page, **fixtures)
            assert not page.waiting, "these commands were not run"

        return pytest.mark.parametrize("page", [name], indirect=True)(whole)

    return decorate


@pytest.fixture
def page(request, work, hub, monkeypatch):
    hub.add_folder("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())
    hub.add_folder("HuggingFaceTB/SmolLM2-135M", tiny(chat=False))
    (work.path / "configs").symlink_to(ROOT / "configs")
    for name, first in (("tickets.csv", 0), ("test.csv", 10), ("questions.csv", 20)):
        work.write(name, "text,team\n" + "".join(f"Hello {first + n},{'ab'[n % 2]}\n" for n in range(6)))
    work.config(TICKETS, name="base")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    return Page(request.param, work)


def write_banking77(work):
    """Two intents, which a tiny model can learn. One is that of the tutorial's last prompt."""
    intents = ("I lost my card on the train.,a", "Hello there!,b")

    def rows(numbers):
        return "text,category\n" + "".join(f"{n} {intents[n % 2]}\n" for n in numbers)

    work.write("banking77_train.csv", rows(range(520)))
    work.write("banking77_test.csv", rows(range(600, 620)))


# The text


@pytest.mark.parametrize("name", tables())
def test_generated_tables_are_in_step_with_the_code(name):
    assert (DOCS / name).read_text() == current(name), "run `python -m tests.support.reference`"


def test_every_public_name_exists_and_is_documented():
    page = (DOCS / "python.md").read_text()
    assert all(getattr(ltune, name) and f"`{name}" in page for name in ltune.__all__)


def test_links_lead_to_a_file_and_to_a_heading_in_it():
    broken = []
    for page in PAGES.values():
        for link in re.findall(r"\]\((?!https:)([^)]+)", prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"].read_text())
    assert set(listed) == {path.name for path in DOCS.glob("*.md")}


def test_the_source_files_that_pages_name_exist():
    named = {path for page in PAGES.values() for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    assert len(named) > 20
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "src/ltune" / path).exists())] == []


def test_the_architecture_page_has_every_package():
    packages = {path.parent.name for path in (ROOT / "src/ltune").glob("*/__init__.py")}
    assert packages <= Page("architecture.md", None).keys_of_table("Package")


def test_every_yaml_example_is_a_valid_config():
    required = {"model.name_or_path": "a", "data.train": "a.csv"}
    examples = [text for name in PAGES for text in blocks(name, "yaml")]
    assert len(examples) > 20
    for text in examples:
        values = flatten(load_yaml(text))
        missing = {key: value for key, value in required.items() if not any(name.startswith(key) for name in values)}
        assert isinstance(parse_config(nest(missing | values)), ltune.Config), text


def test_every_page_with_commands_has_a_test():
    assert {name for name in PAGES if commands(name)} - TESTED_ELSEWHERE.keys() == TESTED


# The commands


@on_page("README.md")
def test_from_a_file_to_a_gguf_model(page, work):
    page.run("init")
    assert ltune.read_config("smollm2.yaml").data.columns == {"prompt": "text", "response": "team"}

    assert re.search(r"Hello \d<\|im_end\|>\n<\|im_start\|>assistant\n⟦[ab]<\|im_end\|>⟧", page.run("inspect"))

    run = work.path / "run"
    assert f"{run / 'adapter'} (step 16)" in page.run("fit")
    assert (run / "adapter/adapter_model.safetensors").exists()
    assert (run / "report.html").exists()

    assert re.match(r"2 examples +base +prompted +tuned\nLoss ", page.run("evaluate"))

    assert page.run("chat").strip() == work.ltune("generate", "run", "--prompt", "Hello").strip() != ""

    page.run("export")
    assert gguf_type(run / "gguf/model-f16.gguf") == gguf.LlamaFileType.MOSTLY_F16


@on_page("config.md")
def test_files_flags_and_presets(page, work):
    work.write("mine.yaml", "optimizer: {schedule: linear, lr: 0.5}")
    page.run("fit")
    (run,) = (work.path / "runs").iterdir()
    merged = {"data.val_size": 2, "optimizer.schedule": "linear", "optimizer.lr": 1e-4, "model.lora.r": 8}
    assert saved_config(run).items() >= merged.items()
    assert saved_config(run)["data.train"] == str(work.path / "tickets.csv")

    with pytest.raises(SystemExit) as ended:
        page.run("fit")
    assert ended.value.code == 0
    assert flatten(yaml.safe_load(work.stdout)).items() >= {"data.val_size": 2, "optimizer.schedule": "cosine"}.items()
    assert list((work.path / "runs").iterdir()) == [run]

    explained = page.run("fit")
    assert "The peak learning rate" in explained
    assert "weight_decay" not in explained

    assert {"quickstart", "banking77", "qwen3"} <= set(page.run("init").split())
    page.run("init")
    assert (work.path / ltune.read_config("quickstart.yaml").data.train).exists()
    page.run("init")
    chosen = {"model.name_or_path": "Qwen/Qwen3-4B", "data.columns.response": "team", "trainer.accelerator": "gpu"}
    assert flatten(yaml.safe_load((work.path / "qwen3.yaml").read_text())).items() >= chosen.items()


@on_page("data.md")
def test_inspect(page, work):
    rows = len(read_lines(ROOT / "configs/data/quickstart_train.jsonl"))
    shown = page.run("inspect")
    assert f"{rows} read = {rows} kept" in shown
    assert re.search(r"assistant\n⟦(account|billing|shipping|technical)<\|im_end\|>⟧", shown)
    assert all(line in shown for line in ("4 labels", "Truncated answers", "Duplicate rows", "Steps in all"))

    figures = json.loads(page.run("inspect"))
    assert set(re.findall(r"`(\w+)`", page.text.partition("among them")[2].partition(".")[0])) <= figures.keys()
    dumped = read_lines(work.path / "tokens.jsonl")
    assert [row["line"] for row in dumped] == list(range(1, rows + 1))
    assert list(dumped[0]) == ["source", "line", "input_ids", "labels"]
    assert sum(label != -100 for row in dumped for label in row["labels"]) == figures["trained_tokens"]


@on_page("evaluate.md")
def test_evaluate_and_compare(page, work):
    run = work.fit(TICKETS, name="runs/mine")
    work.fit(TICKETS | {"optimizer.lr": 0.02}, name="runs/other")
    loss = column(run, "val/loss")[-1]
    assert float(re.search(r"val/loss +(\S+)", page.run("validate"))[1]) == pytest.approx(loss, abs=1e-5)

    assert re.match(rf"2 examples +base +prompted +tuned\nLoss +\S+ +- +{loss:.4f}\n", page.run("evaluate"))
    assert read_json(run / "evaluation.json")["tuned"]["loss"] == pytest.approx(loss, rel=1e-4)

    results = json.loads(page.run("evaluate"))
    assert (results["examples"], results["left_out"]) == (6, {})
    assert results == read_json(run / "evaluation.json")
    assert page.keys_of_table("Key of a prediction") <= read_lines(run / "predictions.jsonl")[0].keys()

    by_team = page.run("evaluate")
    assert re.match(r"2 examples +tuned\n", by_team)
    assert re.search(r"\nteam +Examples +Exact match, tuned\n[ab] ", by_team)

    work.write("text_c4.jsonl", [{"text": f"What is {n} plus 7? It is {n + 7}."} for n in range(4)])
    assert re.search(r"Tuned minus +base\nLoss +[+-]", page.run("evaluate"))

    page.run("evaluate")
    compared = page.run("compare")
    assert re.search(r"optimizer.lr +0.01 +0.02\n", compared)
    assert re.search(r"Against runs/mine +runs/other +Better if\nLoss +[+-]", compared)
    assert (run / "evaluations/comparison.html").exists()


@pytest.mark.slow
@on_page("baselines.md")
def test_baselines_and_judges(page, work):
    for name in ("mine", "other"):
        work.fit(TICKETS, name=f"runs/{name}")
    assert "The base model, with an instruction and 2 training rows" in page.run("evaluate")

    work.write("answers.csv", "text,prediction\n" + "".join(f"Hello {n},a\n" for n in range(10, 16)))
    assert re.search(r"(?s)tuned +other +answers.csv\n.*\nExact match .* 50.0% \S+ to \S+\n", page.run("evaluate"))

    with endpoint(lambda _: "Verdict: 4") as (url, _):
        for expected in (r"tuned +theirs\n", r"Judge's grade, 1 to 5 +4.00"):
            words = [url if word.startswith("http") else word for word in page.take("evaluate")]
            assert re.search(expected, work.ltune(*words))
    assert page.keys_of_table("Key") == {field.name for field in fields(Endpoint)}


def test_generate_and_chat(work, monkeypatch):
    """The first commands of generation.md. The others are in tests/evaluation."""
    for name, first in (("tickets.csv", 0), ("questions.csv", 20)):
        work.write(name, "text,team\n" + "".join(f"Hello {first + n},{'ab'[n % 2]}\n" for n in range(6)))
    page, run = Page("generation.md", work), work.fit(TICKETS, name="runs/mine")
    greedy = page.run("generate")
    assert greedy.strip()
    assert work.ltune("generate", run, "--prompt", "Where is my parcel?") == greedy

    page.take("generate"), page.take("chat")
    page.run("generate")
    answers = read_lines(work.path / "answers.jsonl")
    assert [answer["row"]["text"] for answer in answers] == [f"Hello {n}" for n in range(20, 26)]
    assert all(answer["correct"] == (answer["response"].strip() == answer["reference"]) for answer in answers)

    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert page.run("chat").strip()


@on_page("export.md")
def test_exports(page, work):
    needs("llama-quantize")
    run = work.fit(TICKETS, name="runs/mine")
    page.run("export")
    assert gguf_type(run / "gguf/model-q4_k_m.gguf") == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert re.search(r"(?m)^FROM .*model-q4_k_m.gguf", (run / "gguf/Modelfile").read_text())

    assert float(re.match(r"Logits differ from the trained model's by at most (\S+)", page.run("export"))[1]) < 1e-4
    assert isinstance(transformers.AutoModelForCausalLM.from_pretrained(run / "merged"), transformers.LlamaForCausalLM)
    assert "max_new_tokens" not in read_json(run / "merged/generation_config.json")

    card = (run / "adapter/README.md").read_text()
    scored = page.run("evaluate")
    assert re.match(r"2 examples +base +prompted +tuned +export\n", scored)
    assert re.search(r"Answers that changed +\d of 2", scored)
    assert (run / "adapter/README.md").read_text() == card

    page.run("export")
    assert gguf.GGUFReader(run / "gguf/adapter-f16.gguf").fields["adapter.type"].contents() == "lora"
    assert (run / "adapter/chat_template.jinja").exists()


@on_page("other-trainers.md")
def test_convert(page, work):
    recipe = {"model_name_or_path": str(tiny()), "use_peft": True, "dataset_mixer": {"train.jsonl": 1}}
    recipe |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "neftune_noise_alpha": 5}
    work.write("recipe.yaml", yaml.safe_dump(recipe))
    page.run("convert")
    assert ltune.read_config("config.yaml").data.global_batch_size == 2 * 3 * 8
    (line,) = (line for line in blocks("other-trainers.md", "")[0].splitlines() if "neftune" in line)
    assert line in work.stderr

    assert "10 read = 10 kept" in page.run("inspect")


@pytest.mark.slow
@on_page("tutorial.md")
def test_the_tutorial(page, work):
    needs("llama-quantize")
    write_banking77(work)
    page.run("init")
    assert (work.path / "banking77.yaml").read_text() == (ROOT / "configs/banking77.yaml").read_text()
    assert blocks("tutorial.md", "yaml")[0] in (work.path / "banking77.yaml").read_text()

    shown = page.run("inspect")
    assert "Rows        520 read = 320 kept + 200 held out + 0 dropped" in shown
    assert re.search(r"on the train.\n⟦a</s>⟧", shown)

    assert re.search(r"Folder +\S+/rates/\d-lr=", page.run("sweep"))
    for _ in range(2):
        assert page.run("evaluate").startswith("200 examples")
    compared = page.run("compare")
    assert re.search(r"200 examples +rates/2-lr=auto +rates/3-lr=4e-3\n", compared)
    assert re.search(r"(?s)Against rates/2-lr=auto.*\nExact match +[+-]\S+% \(\S+% to \S+%\)", compared)

    plain, run = work.path / "plain", work.path / "run"
    page.run("fit")
    assert ltune.Run(plain).step == 4 * 10
    page.run("evaluate")
    assert read_json(plain / "evaluation.json")["tuned"]["exact_match"] > 0.9

    for name in ("intents.py", "intents.yaml"):
        shutil.copy(ROOT / "examples" / name, work.path)
    page.run("fit")
    assert ltune.Run(run).step == 5 * 10
    assert "Next-token loss" in page.run("evaluate")
    compared = page.run("compare")
    assert re.search(r'objective +"next_token" +"intents.MostlyLabel"\n', compared)
    assert re.search(r"200 examples +plain +run\n", compared)

    assert re.match(r"20 examples +tuned\n", page.run("evaluate"))
    assert read_json(run / "evaluation.json")["tuned"]["exact_match"] > 0.9

    assert page.run("generate") == "a\n"

    with work.start(*page.take("serve"), "--port", 0) as server:
        try:
            address = server.stdout.readline().strip()
            with build_opener(ProxyHandler({})).open(f"{address}/models", timeout=60) as response:
                assert {model["id"] for model in json.load(response)["data"]} == {"run", "base"}
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 143

    page.run("export")
    assert gguf_type(run / "gguf/model-q4_k_m.gguf") == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert (run / "gguf/Modelfile").exists()


@pytest.mark.slow
@on_page("sweep.md")
def test_sweeps(page, work):
    work.config(TICKETS | {"trainer.max_epochs": 4}, name="base")
    assert re.search(r"Best +optimizer.lr", page.run("sweep"))
    assert names_in(work.path / "sweep") >= {"1-lr=1e-4", "2-lr=3e-4", "3-lr=1e-3", "sweep.json"}

    result = json.loads(page.run("sweep"))
    assert result.keys() == page.keys_of_table("Key")
    assert sorted(trial["status"] for trial in result["trials"]) == ["dropped", "dropped", "finished", "finished"]
    finished = [trial for trial in result["trials"] if trial["status"] == "finished"]
    assert result["best"] == min(finished, key=lambda trial: trial["score"])["folder"]


@pytest.mark.slow
@on_page("learning-rate.md")
def test_the_default_learning_rate(page, work):
    work.config(TICKETS | {"model.name_or_path": str(tiny(hidden_size=576))}, name="base")
    page.run("inspect")
    assert blocks("learning-rate.md", "")[0] in work.stderr

    write_banking77(work)
    work.ltune("init", "banking77")
    table = page.run("sweep")
    assert f"auto ({5e-4 * (2000 / 64) ** 0.78:.3g})" in table
    assert table.count("at step 20") == 4


@pytest.mark.slow
@on_page("runs.md")
def test_a_run_folder_and_its_resume(page, work):
    run = work.path / "runs/mine"
    page.run("fit")
    of_other_commands = {"evaluation.json", "predictions.jsonl", "evaluations", "parent"}
    assert page.keys_of_table("Path") - names_in(run) == of_other_commands | {"rollouts.jsonl", "watched.jsonl"}
    assert page.keys_of_table("Column of `metrics.csv`") <= set((run / "metrics.csv").read_text().split()[0].split(","))
    status = read_json(run / "status.json")
    assert (status["state"], status["step"]) == ("finished", 1)
    assert status.keys() <= page.keys_of_table("Key")
    assert f"`run.json` has format version {read_json(run / 'run.json')['format_version']}" in page.text
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    assert f'["format_version"]`, is {checkpoint["ltune"]["format_version"]}.' in page.text

    page.run("fit")
    assert column(run, "step") == [1, 2]
    assert names_in(run / "checkpoints") == {"step-000001.ckpt", "step-000002.ckpt", "last.ckpt"}


@pytest.mark.slow
@on_page("adapters.md")
def test_starting_points(page, work):
    page.run("fit")
    assert (work.path / "full/model/model.safetensors").exists()

    first, second, third = (work.path / "runs" / name for name in ("first", "second", "third"))
    page.run("fit")
    page.run("fit")
    assert ltune.Run(second).record.baseline["val/loss"] == pytest.approx(column(first, "val/loss")[-1], rel=1e-5)
    assert (second / "parent/adapter_model.safetensors").exists()

    page.run("fit")
    assert not read_json(third / "adapter/adapter_config.json")["base_model_name_or_path"]

    assert "(rank 32)" in page.run("merge")
    assert read_json(work.path / "runs/joined/merge.json")["weights"] == [0.7, 0.3]


@pytest.mark.slow
@on_page("preferences.md")
def test_dpo(page, work):
    work.write("DATA/openai_dpo_orca.jsonl", pairs(128))
    page.run("init")
    assert ltune.read_config("smollm2.yaml").objective == "dpo"
    page.run("fit")
    assert ltune.Run("run").step == 11
    assert all(column(work.path / "run", f"val/{name}")[-1] is not None for name in page.keys_of_table("Name"))
    scored = page.run("evaluate")
    assert re.search(r"Preference accuracy +50.0%", scored)
    assert "The longer answer wins" in scored


@pytest.mark.slow
@on_page("grpo.md")
def test_grpo(page, work):
    page.run("init")
    page.run("fit")
    assert "Pass rate of final_number" in page.run("inspect")
    page.run("fit")
    logged = (work.path / "runs/grpo/metrics.csv").read_text().split()[0].split(",")
    assert {f"train/{name}" for name in page.keys_of_table("Under `train/`")} <= set(logged)
    assert re.search(r"Reward +\d", page.run("evaluate"))


@pytest.mark.slow
@on_page("images.md")
def test_images(page, work, hub):
    hub.add_folder("HuggingFaceTB/SmolVLM-256M-Instruct", seeing())
    for number in range(20):
        Image.new("RGB", (20 + number, 20), color := ("red", "blue")[number % 2]).save("new.jpg")
        work.write(f"photos/{color}/{number}.jpg", (work.path / "new.jpg").read_bytes())
    page.run("init")
    assert re.search(r"\[4 image tokens\].*\nAssistant:⟦ (red|blue)<end_of_utterance>⟧", page.run("inspect"))
    page.run("fit")
    losses = column(work.path / "runs/grocery", "train/loss")
    assert losses[-1] < losses[0]
    assert "Exact match" in page.run("evaluate")
    assert page.run("generate").strip()
    exported = transformers.AutoProcessor.from_pretrained(work.path / "runs/grocery/adapter")
    inputs = exported(text=["<image>"], images=[[Image.open("new.jpg")]])
    assert inputs["input_ids"][0].count(exported.image_token_id) == 4


@pytest.mark.slow
@on_page("distillation.md")
def test_distillation(page, work, hub):
    hub.add_folder("HuggingFaceTB/SmolLM2-360M-Instruct", tiny("qwen2"))
    for command in ("init", "fit", "fit"):
        page.run(command)
    losses = column(work.path / "runs/student", "train/loss")
    assert losses[-1] < losses[0] / 2
    assert "Loss" in page.run("evaluate")


@pytest.mark.parametrize(("name", "objective"), [("grpo.md", ltune.GRPO), ("distillation.md", ltune.Distill)])
def test_a_methods_page_has_all_its_arguments(name, objective):
    assert Page(name, None).keys_of_table("Argument") == signature(objective).parameters.keys()


@pytest.mark.slow
@on_page("pretraining.md")
def test_pretraining(page, work):
    work.write("text_c4.jsonl", [{"text": f"What is {n} plus 7? It is {n + 7}. " * 20} for n in range(100)])
    page.run("fit")
    run = work.path / "runs/pretrain"
    losses, model = column(run, "train/loss"), transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    assert model.config.vocab_size == len(transformers.AutoTokenizer.from_pretrained(tiny(chat=False)))
    assert len(losses) == 40
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@on_page("retrieval.md")
def test_retrieval(page, work):
    work.write(
        "pairs.csv", "query,passage\n" + "".join(f"What is {n} plus?,{n} plus seven is {n + 7}\n" for n in range(20))
    )
    work.write("passages.txt", "Hello\nthere\n")
    for command in ("mine", "init", "fit", "evaluate", "embed", "export"):
        page.run(command)
    names = {"ltune": ltune}
    exec(blocks("retrieval.md", "python")[0], names)
    assert names["scores"].shape == (1, 1)
    assert read_json(work.path / "runs/mine/evaluation.json")["passages"] == 20
    assert (work.path / "passages.npy").exists()
    assert page.keys_of_table("Argument") == set(signature(Contrastive).parameters)


@pytest.mark.slow
@on_page("llama2vec.md")
def test_llama2vec(page, work):
    texts = [f"What is {n} plus 7?" for n in range(12)]
    rows = [{"input": texts[n], "output_summarize": texts[n], "output_predict": texts[n + 1]} for n in range(11)]
    work.write("llara_pretrain.jsonl", rows)
    page.run("fit")
    names = {"ltune": ltune}
    exec(blocks("llama2vec.md", "python")[0], names)
    assert names["run"].step == 9
    for term in page.keys_of_table("Validation loss"):
        assert column(work.path / "runs/mine", f"val/{term}")[-1] < names["run"].record.baseline[f"val/{term}"]
    assert names["scores"].shape == (1, 1)
    assert float((names["queries"] ** 2).sum()) == pytest.approx(1)


@pytest.mark.slow
@on_page("memory.md")
def test_the_estimate_for_a_gpu(page):
    shown = page.run("inspect")
    assert re.search(r"Memory +about \S+ GiB of 24.0 available = ", shown)
    assert re.search(r"Rows of up to [\d,]+ tokens would fit", shown)


@pytest.mark.slow
@on_page("extending.md")
def test_a_strangers_code_runs_only_when_trusted(page, work):
    work.plug("def rename(row): return {'prompt': row['text'], 'response': row['team']}")
    work.fit(TICKETS | {"data.columns": None, "data.transform": "mine.rename"}, name="runs/theirs")
    assert "--trust_code" in work.refused("evaluate", "runs/theirs")
    assert page.run("evaluate").startswith("2 examples")


@pytest.mark.slow
@pytest.mark.slow
@on_page("distributed.md")
def test_two_ranks_make_the_updates_of_one(page, work):
    short = ["--trainer.accelerator", "cpu", "--trainer.max_steps", 2, "--data.max_val_examples", 2]
    with work.start(*page.take("fit"), *short) as process:
        _, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    work.ltune("fit", "--config", "configs/quickstart.yaml", "--output_dir", "alone", *short)
    for name in ("train/loss", "grad_norm"):
        assert column(work.path / "run", name) == pytest.approx(column(work.path / "alone", name), rel=1e-3)


def test_the_example_of_a_new_method_trains(work):
    work.plug(blocks("architecture.md", "python")[0])
    run = work.fit({"objective": "mine.Hardest", "optimizer.lr": "auto"})
    assert saved_config(run)["optimizer.lr"] == 1e-4
    assert ltune.Run(run).record.scores["confident"].title == "Tokens above 50%"
    assert max(column(run, "tokens")) <= work.data().longest

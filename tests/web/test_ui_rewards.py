"""The form and the pages of a run that learns from rewards."""

from tests.support.pages import typed
from tests.support.rollouts import grpo, teacher


def test_the_form_takes_rewards_and_a_teacher_and_runs_no_function_unasked(pages):
    assert "answers these prompts itself" in pages.panel("preview", {"objective": "{name: grpo, rewards: [stopped]}"})
    assert "teacher" in pages.panel("preview", {"objective": f"{{name: distill, teacher: {teacher()}}}"})
    for arguments in ("rewards: [mine.short]", "rewards: [stopped], tools: [mine.tool]"):
        errors = pages.errors("/new/preview", typed({"objective": f"{{name: grpo, {arguments}}}"}))
        assert "--trust_code" in errors["objective"]


def test_the_pages_show_the_reward_in_place_of_the_loss(pages, work):
    work.fit(grpo() | {"data.val_size": 2, "trainer.max_steps": 1})
    page = pages.read("/run", path="run")
    assert page.index("Train reward") < page.index("Validation reward") < page.index("Reward") < page.index("Loss")
    assert "reward" in pages.read("/")

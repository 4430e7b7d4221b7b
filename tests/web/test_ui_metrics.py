"""The quick ways of reading a run that the pages use, against the whole read."""

import pytest

from ltune.reports.charts import chart
from ltune.run.folder import RunFolder
from ltune.run.metrics import read_last, read_latest, read_metrics
from ltune.run.status import is_held


@pytest.mark.parametrize("steps", [0, 7, 5003])
def test_a_sample_keeps_every_validation_and_the_last_step(tmp_path, steps):
    path = tmp_path / "metrics.csv"
    lines = [f"{n},{1 / n},{n if n % 97 == 0 else ''},\n" for n in range(1, steps + 1)]
    path.write_text("".join(["step,train/loss,val/loss,unused\n", *lines, "5004,0."]))
    whole, sample, latest = read_metrics(path), read_metrics(path, 100), read_latest(path)
    assert len(whole) == steps
    assert min(steps, 90) <= len(sample) <= 200
    assert [row for row in sample if "val/loss" in row] == [row for row in whole if "val/loss" in row]
    for name in ("train/loss", "val/loss", "unused", "absent"):
        assert read_last(path, name) == next((row[name] for row in reversed(whole) if name in row), None)
    for rows in (sample, latest):
        assert rows[-1:] == whole[-1:]
        assert all(row == whole[int(row["step"]) - 1] for row in rows)


def test_a_folder_is_locked_only_while_it_is_written(tmp_path):
    folder = RunFolder(tmp_path)
    assert not is_held(folder.lock)
    with folder.locked():
        assert is_held(folder.lock)
        assert is_held(folder.lock)
    assert not is_held(folder.lock)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([2, 1], "0 0.5 1 1.5 2"),
        ([0, 0], "0 0.5 1"),
        ([5, 0], "0 2 4 6"),
        ([-3, -1], "-3 -2 -1 0"),
        ([10, 0.1], "0.1 1 10"),
        ([0.7, 2e-9], "1e-10 1e-08 1e-06 0.0001 0.01 1"),
    ],
)
def test_a_loss_that_falls_far_gets_a_log_scale_and_points_lie_on_their_ticks(values, labels):
    drawn = chart("Loss", {"": list(enumerate(values))})
    heights = {float(label): height for height, label in drawn.y_ticks}
    assert " ".join(label for _, label in drawn.y_ticks) == labels
    assert ("log scale" in drawn.title) == (min(heights) > 0)
    for value, (_, height) in zip(values, drawn.lines[""], strict=True):
        assert (
            heights[min(t for t in heights if t >= value)] <= height <= heights[max(t for t in heights if t <= value)]
        )

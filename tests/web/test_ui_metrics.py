"""The quick ways of reading a run that the pages use, against the whole read."""

import pytest

from ltune.run.folder import RunFolder
from ltune.run.metrics import read_latest, read_metrics
from ltune.web.ui.locks import is_held


@pytest.mark.parametrize("mark", ",;")
@pytest.mark.parametrize("steps", [0, 7, 5003])
def test_a_sample_keeps_every_validation_and_the_last_step(tmp_path, steps, mark):
    path = tmp_path / "metrics.csv"
    lines = [f"{n},{1 / n},{n if n % 97 == 0 else ''},\n" for n in range(1, steps + 1)]
    path.write_text("".join(["step,train/loss,val/loss,unused\n", *lines, "5004,0."]).replace(",", mark))
    whole, sample, latest = read_metrics(path), read_metrics(path, 100), read_latest(path)
    assert len(whole) == steps
    assert min(steps, 90) <= len(sample) <= 200
    assert [row for row in sample if "val/loss" in row] == [row for row in whole if "val/loss" in row]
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

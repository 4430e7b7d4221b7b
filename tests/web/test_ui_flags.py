"""The evaluation form's flags name no file that the page may not show."""

import pytest

from ltune.web.ui.forms.fields import Faults
from ltune.web.ui.forms.flags import evaluation_flags
from ltune.web.ui.workspace import Workspace


@pytest.mark.parametrize("name", ["rubric.txt", "rubric.yaml", "rubric", "my rubric.md"])
def test_a_rubric_file_of_any_name_must_lie_inside(tmp_path, name):
    (inside := tmp_path / "inside").mkdir()
    for path in (tmp_path / name, inside / name, inside / f".{name}"):
        path.write_text("Be right.")
    workspace = Workspace(inside)
    assert evaluation_flags({"judge": "model", "rubric": name}, workspace)[-2:] == ["--rubric", name]
    for refused in (f"../{name}", str(tmp_path / name), f".{name}"):
        with pytest.raises(Faults, match="is outside"):
            evaluation_flags({"judge": "model", "rubric": refused}, workspace)

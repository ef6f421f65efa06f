"""The manual's examples run, and print what it shows."""

import re

import pytest
from support import DOCS


@pytest.mark.filterwarnings("ignore:0 of .* distinct kernels have a record")  # a short search may find nothing
@pytest.mark.parametrize("page", ["tutorial", "python", "numpy", "deployment", "extending"])
def test_the_examples_of_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, scope = (DOCS / f"{page}.md").read_text("utf-8"), {}
    examples = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", text, re.DOTALL)
    assert examples
    for code, shown in examples:
        exec(code, scope)
        printed = capsys.readouterr().out
        assert not shown or printed == shown

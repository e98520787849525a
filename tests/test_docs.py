"""Run each page's Python blocks in order, in one namespace."""

import re
from unittest.mock import patch

import pytest
from cases import ROOT

from tel_triton import dispatch

PAGES = {
    path: re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize(
    "path", [path for path, blocks in PAGES.items() if blocks], ids=lambda path: path.name
)
def test_code_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__docs__"}
    with patch.dict(dispatch.BACKENDS):  # a page adds one
        for block in PAGES[path]:
            exec(compile(block, str(path), "exec"), namespace)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]+)', path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []

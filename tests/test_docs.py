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
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', path.read_text())
    for link in links:
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        if anchor:
            assert anchor in anchors_of(target), link


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    words = [re.sub(r"[^\w\- ]", "", heading.lower()) for heading in headings]
    return [each.replace(" ", "-") for each in words]

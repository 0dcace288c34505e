"""The docs' Python blocks run, page by page, and their links lead somewhere."""

import multiprocessing
import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


def marked(page):
    return pytest.param(page, marks=pytest.mark.keras_3 if "import keras" in code_of(page) else ())


@pytest.mark.parametrize(
    "page", [marked(p) for p in PAGES if code_of(p)], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path):
    # A page may turn eager mode off, so it gets a process, from one that has TensorFlow loaded.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["monitrain.trainer"])
    (tmp_path / "page.py").write_text(code_of(page))
    launch = "import os, runpy; os.chdir(where); runpy.run_path('page.py', run_name='__main__')"
    process = context.Process(target=exec, args=(launch, {"where": tmp_path}))
    process.start()
    process.join()
    assert process.exitcode == 0


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor

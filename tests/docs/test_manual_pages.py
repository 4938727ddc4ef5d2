"""The README's quick start, and the manual's examples, API reference and links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import api_reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_quick_start_trains():
    output = subprocess.check_output([sys.executable, ROOT / "scripts" / "digits.py"], text=True)
    assert float(re.search(r"accuracy: ([\d.]+)", output)[1]) > 0.97


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})


def test_the_api_reference_is_current():
    assert api_reference.OUTPUT_FILE.read_text("utf-8") == api_reference.build_page()


def test_relative_links_have_targets():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to missing {target}"

"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def script(page):
    """A page's Python blocks and its `$ renorm-onnx` lines, in order, as one program."""
    parts = []
    for language, text in _BLOCK.findall(page.read_text()):
        if language == "python":
            parts.append(text)
            continue
        for line in re.findall(r"^\$ renorm-onnx (.*)", text.replace("\\\n", " "), re.MULTILINE):
            command = [sys.executable, "-m", "renorm_onnx", *shlex.split(line, comments=True)]
            parts.append(f"__import__('subprocess').run({command!r}, check=True)\n")
    return "".join(parts)


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(script(page))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

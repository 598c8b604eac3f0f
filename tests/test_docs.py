"""The manual's code runs as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_blocks(page, languages):
    """Runs each block in turn, or saves it if its first line names a file. Returns their number."""
    blocks = re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page.read_text(), re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks:
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            Path(name[1]).write_text(code)
        else:
            command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            subprocess.run([*command, code], check=True, env={**os.environ, "PATH": path})
    return len(blocks)


def test_from_an_own_environment_to_a_trained_policy():
    assert run_blocks(ROOT / "docs/own-environment.md", ["python", "yaml", "sh"]) == 5


def test_the_readmes_python():
    assert run_blocks(ROOT / "README.md", ["python"]) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""The manual's commands and code run, and its links and tables hold."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from helpers import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
AT_FULL_LENGTH = ROOT / "docs/own-environment.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

BRIEF = "--model.total_timesteps=64 --model.n_eval_episodes=1 --model.max_eval_episode_steps=30"
SHORTENED = {
    "fit": f"{BRIEF} --model.n_envs=2",
    "test": "--model.n_eval_episodes=1",
    "seeds": f"{BRIEF} --seeds=2 --jobs=1 --episodes=1",
    "tune": f"{BRIEF} --trials=1 --confirm_seeds=0 --jobs=1 --episodes=1",
}
"""Flags that make a command take a moment."""
NEEDS_MORE = re.compile(r"gpu|ddp|n_workers|atari|pong")
"""Commands whose settings are checked without running them. Other tests cover what they do."""
SIMULATOR = "import gymnasium; gymnasium.register('Plant-v0', 'toy_envs:Counter')"


def blocks(page):
    """The language and code of each block. One whose first line names a file is saved instead."""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            Path(name[1]).write_text(code)
        else:
            yield language, code


def run_shortened(line):
    words = shlex.split(line, comments=True)
    if words[0] == "python" and words[1].endswith(".py"):
        assert (ROOT / words[1]).is_file()
    elif "rl_lightning" in words:
        command, *flags = words[words.index("rl_lightning") + 1 :]
        if command == "fit" and NEEDS_MORE.search(line):
            cli(command, *flags, "--print_config")
        elif "--ckpt_path" in flags and command == "fit":
            cli(command, *flags)
        else:
            cli(command, *flags, *SHORTENED.get(command, "").split())
    else:
        assert words[0] in ("make", "pip", "tensorboard")


@each_page
@pytest.mark.filterwarnings("ignore::UserWarning:minari")  # It asks for an author, and so on.
def test_the_commands_and_code_run(page, monkeypatch):
    monkeypatch.setattr("rl_lightning.reports.policy_plot._ENOUGH_STATES", 100)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    Path("my_simulator.py").write_text(SIMULATOR)
    text = page.read_text()
    if "version_0" in text and "fit --config" not in text.partition("version_0")[0]:
        cli("fit", *BRIEF.split())  # The page takes a run for granted.

    if page == AT_FULL_LENGTH:
        monkeypatch.setattr(f"{__name__}.SHORTENED", {})
    monkeypatch.syspath_prepend(Path.cwd())
    for language, code in blocks(page):
        if language == "py":  # An excerpt.
            example = (ROOT / "examples/pqn.py").read_text()
            is_quoted = " ".join(code.split()) in " ".join(example.split())
            assert is_quoted or code.startswith("def objectives")
        elif language == "python":
            Path("block.py").write_text(code)
            runpy.run_path("block.py")
        else:
            assert language == "sh"
            for line in code.replace("\\\n", " ").splitlines():
                run_shortened(line)


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"""(?:\]\(|src=")(?!https?:)([^)"]+)""", page.read_text()):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_tables_of_options_are_up_to_date():
    script = runpy.run_path(ROOT / "docs/option_tables.py")
    for page in (ROOT / "docs" / name for name in script["PAGES"]):
        assert script["HEADER"] in page.read_text()
        assert page.read_text() == script["updated"](page), "Run python docs/option_tables.py"

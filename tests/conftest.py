import logging
import os
from pathlib import Path

import hypothesis
import pytest
import torch
from lightning import seed_everything

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def session_settings(tmp_path_factory):
    """Builds go to a cache that starts empty, and that parallel test workers share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("RL_LIGHTNING_CACHE", str(shared / "builds"))
    paths = [
        str(Path(__file__).parent),
        str(Path(__file__).parents[1] / "examples"),
        os.environ.get("PYTHONPATH"),
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # Commands name `toy_envs`.
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    seed_everything(0, verbose=False)

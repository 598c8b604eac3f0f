"""The libraries that we compare with, each from PyPI in an environment of its own."""

import functools
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

_SHARED = [
    f"torch=={version('torch').partition('+')[0]}",
    f"gymnasium[box2d,mujoco]=={version('gymnasium')}",
    f"ale-py=={version('ale-py')}",
    "opencv-python-headless",
]
PEERS = {
    "sb3": ["stable-baselines3==2.9.2", "sb3-contrib", *_SHARED],
    "sbx": ["sbx-rl==0.28.*", *_SHARED],
    "rejax": ["rejax==0.1.3", "gymnax<1"],
}


@functools.cache
def peer_python(name: str) -> Path:
    """Installs the peer at first use, with our versions of torch and the environments."""
    folder = Path(__file__).parent / ".peers" / name
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[name]], check=True)
        (folder / "installed").touch()
    return python

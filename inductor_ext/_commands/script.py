"""`inductor-ext run`: become the script's Python, with `startup/sitecustomize.py` in it and in its children."""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from typing import NoReturn

from .startup import sitecustomize


def find_script(name: str) -> str | None:
    """A launcher such as `torchrun` is a Python script on the `PATH`."""
    if os.path.exists(name):
        return name
    found = shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if found is None:
        return None
    with open(found, "rb") as file:
        start = file.read(1024)
    return found if start.startswith(b"#!") and b"python" in start else None


def become_python(arguments: Sequence[str]) -> NoReturn:
    """The process keeps its id, so signals and the exit status are the script's own."""
    path = [os.path.dirname(sitecustomize.__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    run = f"{os.getpid()}:{tempfile.mkdtemp(prefix='inductor_ext_')}"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path), sitecustomize.RUN: run}
    os.execve(sys.executable, [sys.executable, *arguments], environment)

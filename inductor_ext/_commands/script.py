"""`inductor-ext run`: become the script's Python, with `startup/sitecustomize.py` in it and in its children."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import _backend, _report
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


def install_and_report_to(folder: Path) -> None:
    """The file is renewed with each graph, because a worker may end without running its exit handlers."""
    reports: list[_report.Report] = []

    def save(report: _report.Report) -> None:
        reports.append(report)
        author = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
        with contextlib.suppress(FileNotFoundError):  # The first process has ended, or is on another machine.
            (folder / author).write_text(str(_report.joined(reports)), encoding="utf-8")

    _report.listeners.append(save)
    if _backend.installed is None:  # The script may have installed one with settings of its own.
        _backend.install()

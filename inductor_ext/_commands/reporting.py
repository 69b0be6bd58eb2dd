"""In each process of `inductor-ext run`: install the backend, and leave its reports for the first process."""

import contextlib
import os
from pathlib import Path

from .. import _backend, _report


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

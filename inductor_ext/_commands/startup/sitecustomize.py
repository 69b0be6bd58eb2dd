"""Runs at the start of every Python process under `inductor-ext run`.

It imports neither PyTorch nor the package, because scripts set environment variables before they import PyTorch. The
first call of `torch.compile` installs the backend. Each process leaves its report in a folder for the first to print.
"""

import atexit
import functools
import importlib
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

RUN = "_INDUCTOR_EXT_RUN"  # "<id of the first process>:<folder>"
_NOTHING = "inductor_ext: nothing was compiled. The script must call torch.compile; a Trainer needs torch_compile=True."


@functools.cache
def _install(folder: Path) -> None:
    try:
        from inductor_ext._commands import reporting
    except ImportError as error:  # Children inherit the variables, whichever Python they are.
        print(f"inductor-ext: {sys.executable} compiles with stock Inductor: {error}", file=sys.stderr)
    else:
        reporting.install_and_report_to(folder)


def _watch_compile(torch: Any, folder: Path) -> None:
    stock = torch.compile

    @functools.wraps(stock)
    def first_compile(*args: Any, **kwargs: Any) -> Any:
        if torch.compile is first_compile:
            torch.compile = stock
        _install(folder)
        return stock(*args, **kwargs)

    torch.compile = first_compile


class _TorchFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                execute(module)
                _watch_compile(module, self._folder)

            spec.loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def _print_reports(process: int, folder: Path) -> None:
    if os.getpid() != process:  # A fork inherits this handler.
        return
    authors: dict[str, list[str]] = {}
    for path in sorted(folder.glob("*"), key=lambda path: (len(path.name), path.name)):
        authors.setdefault(path.read_text(encoding="utf-8"), []).append(path.name)
    shutil.rmtree(folder, ignore_errors=True)
    parts = [
        text if names == [f"process {process}"] else f"{', '.join(names)}:\n{text}" for text, names in authors.items()
    ]
    sys.stderr.write("\n".join(parts or [_NOTHING]) + "\n")


def _start(process: int, folder: Path) -> None:
    if "torch" in sys.modules:
        _watch_compile(sys.modules["torch"], folder)
    else:
        sys.meta_path.insert(0, _TorchFinder(folder))
    if os.getpid() == process:
        atexit.register(_print_reports, process, folder)


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    if RUN in os.environ:
        _first, _, _folder = os.environ[RUN].partition(":")
        _start(int(_first), Path(_folder))
    _run_the_hidden_sitecustomize()

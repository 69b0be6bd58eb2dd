import dataclasses
import gc
import os
import tempfile
import zlib
from collections import defaultdict

import torch

# Triton reads this when the kernels are defined. With a GPU they run there, and the CPU takes the plain PyTorch path.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("INDUCTOR_EXT_")]:
    del os.environ[name]
os.environ["POT_BACKEND_DISABLE_JAX"] = "1"  # Where JAX is installed, it would take three quarters of the GPU's memory.
_settings_folder = tempfile.TemporaryDirectory()  # so that no calibrated profile is found
os.environ["XDG_CONFIG_HOME"] = _settings_folder.name

import hypothesis
import pytest
from support import without_codegen
from triton.runtime import interpreter

from inductor_ext import _private, _report
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.plan import make_plan

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def _patch_the_language_once():
    """The interpreter patches `triton.language` anew for every call in a kernel. Once a launch and module is enough."""
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(fn):
        if fn.__module__ not in patched:
            patched[fn.__module__] = patch(fn)
        return patched[fn.__module__]

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh


def _skip_the_unread_overflow_checks():
    """The interpreter repeats each integer operation in 64 bits, for an assertion that it then drops."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


if devices.INTERPRETED:
    _patch_the_language_once()
    _skip_the_unread_overflow_checks()


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(0, 1), help="of each file's quick every_release cases")


def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("half")) is None:
        return
    files = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):  # so that no parameter decides the half
        if item.get_closest_marker("every_release") and not item.get_closest_marker("slow"):
            files[item.path].append(item)
    others = {case for cases in files.values() if len(cases) > 1 for case in cases[1 - half :: 2]}
    items[:] = [item for item in items if item not in others]
    config.hook.pytest_deselected(items=list(others))


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test starts seeded and with nothing compiled or planned."""
    torch.manual_seed(0)
    torch.compiler.reset()
    make_plan.cache_clear()


@pytest.fixture
def without_kernels(monkeypatch):
    """On the CPU the ops then run in plain PyTorch, which is much faster than the interpreter."""
    monkeypatch.setattr(devices, "INTERPRETED", False)


@pytest.fixture
def rewritten():
    """Gives the families that the real backend has rewritten so far in this test."""
    with _report.collected() as reports:
        yield lambda: sorted({rewrite.family for rewrite in _report.joined(reports).rewrites})


@pytest.fixture(params=["triton", "reference"])
def device(request, monkeypatch):
    """A device on which the ops take each of their two paths."""
    if request.param == "triton":
        return "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(devices, "INTERPRETED", False)
    return "cpu"


@pytest.fixture
def without_inductor(monkeypatch):
    """Stands in for Inductor, and keeps the code that it is given."""
    seen = []

    class Compiler:
        def __init__(self, mode, options, name):
            self.config = dict(options or {})

        def __call__(self, graph, inputs):
            seen.append(graph.code)
            return without_codegen(graph, inputs)

        def reset(self):
            pass

    monkeypatch.setattr(_private, "stock_inductor", Compiler)
    return seen

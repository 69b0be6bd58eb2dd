"""`install`, and the command that does it for a script."""

import copy
import os
import pickle
import signal
import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, ROOT, python
from torch import compile as compile_by_name

import inductor_ext
from inductor_ext import _report


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that reaches Inductor: whether it was rewritten, and Inductor's settings."""
    seen = []

    def compile_fx(graph, example_inputs, config_patches, **_):
        seen.append(("inductor_ext" in graph.code, config_patches))
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    yield seen
    inductor_ext.uninstall()


class Gate(torch.nn.Module):
    def forward(self, a):
        return F.silu(a) * a


def in_place(module):
    module.compile()
    return module


A = torch.ones(3)


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, compile_by_name, in_place, torch.compile(backend="inductor", fullgraph=True)],
    ids=["plain", "imported by name", "Module.compile", "as a decorator"],
)
@pytest.mark.every_release
def test_only_calls_between_install_and_uninstall_are_redirected(wrap, graphs):
    before = wrap(Gate())
    inductor_ext.install(FORCED)
    during, again = wrap(Gate()), wrap(Gate())
    before(A), during(A), again(A)
    inductor_ext.uninstall()
    torch.testing.assert_close(wrap(Gate())(A), during(A))
    assert [rewritten for rewritten, _ in graphs] == [False, True]


def test_the_last_installed_backend_counts_and_one_uninstall_undoes_all(graphs, monkeypatch):
    stock = dict(vars(torch))
    monkeypatch.setattr(_report, "listeners", [(reports := []).append])
    for backend in (FORCED, None):
        inductor_ext.install(backend)
        torch.compile(Gate())(A)
    assert [len(report.rewrites) for report in reports] == [1, 0]
    inductor_ext.uninstall()
    inductor_ext.uninstall()
    assert all(vars(torch)[name] is member for name, member in stock.items())


def test_modes_and_other_backends_keep_their_meaning(graphs):
    inductor_ext.install(FORCED)
    torch.compile(Gate(), backend="aot_eager")(A)
    assert not graphs
    torch.compile(Gate(), mode="max-autotune")(A)
    ((rewritten, settings),) = graphs
    assert rewritten and settings["max_autotune"] and settings["triton.cudagraphs"]
    with pytest.raises(RuntimeError, match="no_such_option"):
        torch.compile(Gate(), options={"no_such_option": 1})


def test_a_compiled_module_can_be_copied(graphs):
    inductor_ext.install(FORCED)
    compiled = torch.compile(Gate())
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        torch.compiler.reset()
        twin(A)
    assert [rewritten for rewritten, _ in graphs] == [True, True]


def test_only_a_backend_can_be_installed():
    with pytest.raises(TypeError, match=r"install needs an inductor_ext\.Backend or None, not 'eager'"):
        inductor_ext.install("eager")


def run(folder, script, *command, check=True, **env):
    (folder / "train.py").write_text(textwrap.dedent(script))
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)]), "TMPDIR": str(folder), **env}
    done = python("-m", "inductor_ext", "run", *command, cwd=folder, env=env | {"TRITON_INTERPRET": None}, check=check)
    assert not list(folder.glob("inductor_ext_*"))
    return done


def test_a_script_starts_and_ends_as_under_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'their own'")
    script = """
        import sys, sitecustomize
        print(__name__, sys.argv[1:], "torch" in sys.modules, sitecustomize.MARK)
        sys.exit(3)
    """
    for command in (["train.py"], ["-m", "train"]):
        done = run(tmp_path, script, *command, "--help", "-m", "--", "a b", check=False)
        assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '-m', '--', 'a b'] False their own\n")
        assert "nothing was compiled" in done.stderr


def test_a_signal_reaches_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    done = python("-m", "inductor_ext", "run", tmp_path / "train.py", env={"TMPDIR": str(tmp_path)}, check=False)
    assert done.returncode == -signal.SIGTERM


TRAINING = """
    import importlib.util, os
    assert importlib.util.find_spec("torch")
    import torch
    os.environ["INDUCTOR_EXT_FORCE"] = "1"
    z = torch.arange(6.0).view(2, 3)
    def loop(z):
        return z.log_softmax(0).log_softmax(1)
    torch.testing.assert_close(torch.compile(loop)(z), loop(z))
"""


def test_the_report_is_printed_even_after_a_crash(tmp_path):
    done = run(tmp_path, TRAINING + "    1 / 0", "train.py", check=False)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr.partition("\ninductor_ext: 1 rewritten, 0 declined\n")[0]
    assert "train.py:8" in done.stderr


def test_the_ranks_of_torchrun_share_one_report(tmp_path):
    launch = "--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
    done = run(tmp_path, TRAINING, "torchrun", *launch, "--local-addr", "127.0.0.1", "train.py")
    assert "rank 0, rank 1:\ninductor_ext: 1 rewritten" in done.stderr
    assert done.stderr.count("inductor_ext:") == 1


@pytest.mark.parametrize(
    ("command", "env", "message"),
    [
        ([], {}, "name a script"),
        (["ls"], {}, "'ls' is neither a file nor a Python script"),
        (
            ["train.py"],
            {"INDUCTOR_EXT_FROCE": "1"},
            "FROCE. The settings are INDUCTOR_EXT_FORCE, ",
        ),
    ],
)
def test_a_bad_command(command, env, message, tmp_path):
    done = run(tmp_path, "print('ran')", *command, check=False, **env)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr

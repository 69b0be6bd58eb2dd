import argparse
import contextlib
import json
import multiprocessing
import os
import threading
from multiprocessing.connection import Connection
from types import SimpleNamespace

import pytest
from support import error, python

from benchmarks import models, pool
from benchmarks.cases import Case, select
from benchmarks.measure import Result
from benchmarks.worker import CROWDED_OUT


class InThread(threading.Thread):
    """Stands for a process, and so has its own end of the pipe."""

    def __init__(self, target, args):
        super().__init__(target=target, args=(Connection(os.dup(args[0].fileno())), *args[1:]), daemon=True)


def test_the_benchmark_harness_saves_its_results(tmp_path):
    """Two jobs, so that one is suspended. The case that cannot be built does not stop the other."""
    cases, out = ("logsumexp:16,8,40", "loss:16,8,40,0,0,unknown"), tmp_path / "out.json"
    options = "--cpu", "--jobs", 2, "--modes", "forward", "--out", out, "--contenders", "eager", "forced", "floor"
    assert python("-m", "benchmarks", *cases, *options, env={"TRITON_INTERPRET": None}, check=False).returncode == 1
    eager, forced, floor, failed = sorted(json.loads(out.read_text())["results"], key=lambda result: result["case"])
    assert (forced["contender"], forced["note"], floor["error"]) == ("forced", "1 rewritten", None)
    assert 0 < forced["error"] < eager["error"] < 1e-2
    assert failed["note"].startswith("failed: ValueError")


def test_a_benchmark_that_is_crowded_out_runs_again_alone(monkeypatch):
    def work(pipe, paused, args):
        with contextlib.suppress(EOFError):
            while case := pipe.recv():
                crowded = case.name == "large" and args.jobs > 1
                pipe.send([Result(case.name, "", "all" if crowded else "eager", note=CROWDED_OUT * crowded)])

    threads = SimpleNamespace(Pipe=multiprocessing.Pipe, RawValue=multiprocessing.RawValue, Process=InThread)
    monkeypatch.setattr(pool, "multiprocessing", SimpleNamespace(get_context=lambda method: threads))
    monkeypatch.setattr(pool, "work", work)
    monkeypatch.setattr(pool, "_signal", lambda workers, number: None)
    cases = [Case(name, "", "train") for name in ("large", "small")]
    results = pool.Pool(cases, argparse.Namespace(jobs=2)).results()
    assert [(result.case, result.contender) for (result,) in results] == [("small", "eager"), ("large", "eager")]


def test_the_sweeps_share_no_case_and_can_be_selected():
    fitted, unseen = (select([name], ["forward", "train"]) for name in ("fitted", "unseen"))
    assert (len(fitted), len(unseen)) == (260, 200) and not {it.spec for it in fitted} & {it.spec for it in unseen}


@pytest.mark.parametrize(
    "spec",
    [
        "preference:1,16,32,100",
        "policy:2,16,32,100",
        "lora:16,32,64,4",
        "projection:16,32,64,4,fp32",
        "tuning:tiny,1,2,32,mixed+ragged",
        "tuning:tiny,1,2,32,lora+checkpointed",
    ],
)
def test_a_fine_tuning_case_agrees_with_its_reference(spec, monkeypatch):
    tiny = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    monkeypatch.setitem(models.CONFIGURATIONS, "tiny", models.CONFIGURATIONS["qwen3-0.6b"] | tiny)
    workload = Case(spec, spec, "train").build()
    pairs = zip(workload.run(workload.plain, True), workload.reference(True), strict=True)
    assert all(error(got, want) < 0.05 for got, want in pairs)

"""Plans: what they bind their steps to, call after call and thread beside thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import triton
from support import DEVICE, assert_agrees, labels, normal

from inductor_ext import ops
from inductor_ext.kernels.launch import devices, launcher
from inductor_ext.kernels.launch.arguments import Descriptor
from inductor_ext.kernels.launch.plan import make_plan, plan_for
from inductor_ext.kernels.loss.spec import Head, Spec, Trained
from inductor_ext.kernels.loss.table import Pitched
from inductor_ext.kernels.specs import decode, encode
from inductor_ext.ops._loss import statistics

pytestmark = pytest.mark.every_release

LAYOUT = {"block_size": [4, 8]}


class Metadata(NamedTuple):
    num_stages: int
    tensordesc_meta: list | None


class Compiled:
    """Stands for a kernel and for its binary, which needs a stage of shared memory less than it is first given."""

    arg_names, hash, packed_metadata = ("first", "second", "matrix", "BLOCK"), "known", (4, 1, 0)
    src = SimpleNamespace(
        signature=dict(enumerate(["*fp32", (("*fp32", "i32"), "constexpr"), "tensordesc<>", "constexpr"]))
    )

    def __init__(self, launched):
        self.launched = launched

    def warmup(self, *arguments, num_stages, **options):
        self.metadata = Metadata(num_stages, [LAYOUT])
        return self

    def __getitem__(self, grid):
        if self.metadata.num_stages > 2:
            raise triton.OutOfResources(2, 1, "shared memory")
        assert (grid, self.packed_metadata, self.metadata.tensordesc_meta) == ((3, 1, 1), (4, 2, 0), None)
        assert list(self.src.signature.values())[2:] == ["nvTmaDesc", "i32", "i32", "i64", "i64", "constexpr"]
        return self.launched


@pytest.fixture
def planner_for(monkeypatch):
    """Launches take the way that they take on a GPU, up to the compiled kernel."""
    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(launcher, "_encode", lambda it, layout: [(it.base.data_ptr(), layout), *it.shape, *it.strides])

    def planner_for(launched):
        def planner(plan, tensors):
            (a, c), out = tensors, plan.empty((4, 8), torch.float32)
            plan.launch(
                Compiled(launched),
                6,
                c[1:],
                (Pitched(out[2:], 8), None),
                Descriptor(a, (4, 8)),
                BLOCK=3,
                num_stages=3,
                cluster=2,
            )
            return [out]

        return planner

    return planner_for


def inputs():
    room = torch.zeros(5, 4, 8)
    return room[torch.randint(1, 4, ()).item()], room[4, 0, 1:]


def assert_bound(arguments, given, out):
    (first, second, *matrix, block), (a, c) = arguments, given
    assert (first, second, block) == (c[1:].data_ptr(), ((out[2:].data_ptr(), 8), None), 3)
    assert type(second[0]) is Pitched and matrix == [(a.data_ptr(), LAYOUT), 4, 8, 8, 1]


def test_a_launch_follows_its_tensors(planner_for):
    calls, kept = [], []
    planner = planner_for(lambda *arguments: calls.append(arguments))
    for _ in range(5):
        given = inputs()
        kept.append((given, *plan_for(planner, given).run(given)))
    assert make_plan.cache_info().misses == 1
    for arguments, (given, out) in zip(calls, kept, strict=True):
        assert_bound(arguments, given, out)


def test_threads_share_a_plan_and_no_argument(planner_for):
    """All have bound their arguments before any is read."""
    together, seen = threading.Barrier(4, timeout=60), threading.local()

    def launched(*arguments):
        together.wait()
        seen.arguments = arguments

    def call(given):
        (out,) = plan.run(given)
        assert_bound(seen.arguments, given, out)

    plan = plan_for(planner_for(launched), inputs())
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(call, [inputs() for _ in range(12)]))) == 12


def test_a_tensor_that_is_in_no_buffer_is_refused():
    def planner(plan, tensors):
        plan.call(print, tensors[0].T.reshape(-1))
        return []

    with pytest.raises(ValueError, match="only views of the plan's buffers"):
        plan_for(planner, given := [torch.zeros(2, 3)]).run(given)


def test_inputs_that_share_memory_in_one_call_need_not_in_the_next():
    x, y = normal(12, 8), labels(12, classes=12)
    for weight in (x, normal(12, 8), x):
        want = torch.nn.functional.cross_entropy(x @ weight.T, y)
        torch.testing.assert_close(ops.linear_cross_entropy(x, weight, y), want)
    assert make_plan.cache_info().misses == 1


@pytest.mark.parametrize("offsets", [(0, 4, 8), (1, 5, 2)], ids=str)
def test_plans_tell_alignments_apart(offsets, device):
    room = normal(200, device=device, grad=False)
    for offset in offsets:
        z = room[offset:][:160].view(10, 4, 4).requires_grad_()
        assert_agrees(lambda z: ops.sinkhorn(z, 2, log=True), lambda z: z.log_softmax(-1).log_softmax(-2), z)
    assert make_plan.cache_info().misses == 2 * len({offset % 4 for offset in offsets})


def test_a_loss_takes_few_launches_a_chunk_and_calls_pytorch_for_nothing():
    x, w, y = normal(256, 8, dtype=torch.bfloat16), normal(40, 8, dtype=torch.bfloat16), labels(256, classes=40)
    head = Head(x, w, active=y > 0, pick=y, terms=torch.ones(1, 256, device=DEVICE))
    plan = plan_for(statistics.FORWARD.plan, head, Spec(objective="t0*log_p", trained=Trained(x=True, weight=True)), 1)
    assert len(plan.steps) == len(plan.launches) == 1 + 2 * 4


def test_a_spec_as_text():
    spec = Spec("where(le(u, 0), u, 1e-08)", objective="log_p", trained=Trained(weight=True))
    assert encode(spec).startswith("transform=where(le(u, 0), u, 1e-08); objective=log_p; trained.weight #")
    assert decode(Spec, encode(spec)) == spec
    with pytest.raises(ValueError, match=r"no field 'trained\.y'"):
        decode(Spec, "trained.y")

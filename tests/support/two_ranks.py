"""One of two gloo processes. Each check compares with a run in this process alone.

usage: python -m support.two_ranks RANK STORE     (prints a JSON line for each check: its name, and a traceback or null)
"""

import contextlib
import copy
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import FORCED, Probe
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from inductor_ext import _report

VOCABULARY, DEPTH = 37, 16  # The shards are uneven.


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(DEPTH, width), nn.Linear(DEPTH, width), nn.Linear(width, DEPTH)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self, tied=True, width=24):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, DEPTH), nn.Linear(DEPTH, VOCABULARY, bias=False)
        self.layers = nn.Sequential(Mlp(width), Mlp(width))
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, ids):
        z = self.head(self.layers(self.embedding(ids)))
        return F.cross_entropy(z[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), z


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(model, run, twin, own_rows):
    """The second step's loss also reads the returned logits. The third accumulates."""
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.3) for net in (model, twin)]
    for step in range(4):
        ids = torch.randint(VOCABULARY, (4, 7))
        for call, batch in ((run, ids.chunk(2)[dist.get_rank()] if own_rows else ids), (twin, ids)):
            loss, z = call(batch)
            (loss + z.square().mean() if step == 1 else loss).backward()
        if step != 2:
            for ours, alone in zip(model.parameters(), twin.parameters(), strict=True):
                torch.testing.assert_close(whole(ours.grad), alone.grad, rtol=1e-4, atol=1e-6)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@contextlib.contextmanager
def expecting(*families):
    _report.listeners.append((reports := []).append)
    yield
    _report.listeners.pop()
    assert {rewrite.family for rewrite in _report.joined(reports).rewrites} == set(families), reports


def ddp(mesh):
    twin = copy.deepcopy(model := Model())
    with expecting("gate", "logsumexp"):
        parallel = nn.parallel.DistributedDataParallel(model)
        assert_trains_alike(model, torch.compile(parallel, backend=FORCED), twin, own_rows=True)


def ddp_with_many_buckets(mesh, splits):
    """Dynamo cuts the graph where a bucket is full, which here is at every weight of the MLPs."""
    twin, done = copy.deepcopy(model := Model(width=17000)), Probe()
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, gradient_as_bucket_view=True)
    with torch._dynamo.config.patch(optimize_ddp=splits):
        assert_trains_alike(model, torch.compile(parallel, backend=done), twin, own_rows=True)
    joined = [rewrite for rewrite in done.rewrites if rewrite.detail.endswith("and the down projection")]
    assert "logsumexp" in done.families and len(joined) == (0 if splits else 2), done.rewrites


def ddp_that_looks_for_unused_parameters(mesh, drop_logits):
    """As the Trainer's does. Unused logits must not get a gradient of zeros, which takes two GEMMs to pass on."""
    twin, ids = copy.deepcopy(model := Model()), torch.randint(VOCABULARY, (4, 7))
    parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    compiled = torch.compile(parallel, backend=(done := Probe(drop_logits=drop_logits)))
    loss, _ = compiled(ids.chunk(2)[dist.get_rank()])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        loss.backward()
    twin(ids)[0].backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (model, twin)))
    products = [event.input_shapes[0] for event in profile.events() if event.name == "aten::mm"]
    assert "logsumexp" in done.families and products and not any(VOCABULARY in shape for shape in products)


def fsdp2(mesh, **options):
    twin, done = copy.deepcopy(model := Model()), Probe()
    for layer in model.layers:
        layer.compile(backend=done)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, **options)
    assert_trains_alike(model, torch.compile(model, backend=done), twin, own_rows=True)
    assert set(done.families) == {"gate", "logsumexp"}, done.declined


def fsdp2_with_the_head_apart(mesh):
    twin, done = copy.deepcopy(model := Model(tied=False)), Probe()
    fully_shard(model.head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_trains_alike(model, torch.compile(model, backend=done), twin, own_rows=True)
    assert any("shard the head with its parent" in declined.reason for declined in done.declined), done.declined


class Headed(Model):
    """It returns logits, and no loss."""

    def __init__(self, width=24):
        super().__init__(tied=False, width=width)
        self.head = nn.Linear(DEPTH, 300)

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids)).tanh())


def with_the_loss_outside(model, twin, stay_dropped=None, loss=None):
    """`stay_dropped` says that of each step's logits."""
    dropped = []

    def plain(z, ids):
        return F.cross_entropy(z[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    def ours(ids):
        total = (loss or (lambda fn: fn))(plain)(z := model(ids), ids)
        dropped.append(not z.has_values)
        return total, z

    def alone(ids):
        return plain(z := twin(ids), ids), z

    alone.parameters = twin.parameters
    assert_trains_alike(model, ours, alone, own_rows=True)
    assert dropped == (stay_dropped or [True] * 4)


def ddp_with_the_loss_outside(mesh, width=24, stay_dropped=None, **options):
    twin = copy.deepcopy(model := Headed(width))
    parallel = nn.parallel.DistributedDataParallel(model, **options)
    backend = Probe(drop_logits=True)
    with_the_loss_outside(torch.compile(parallel, backend=backend), twin, stay_dropped)
    assert any("DDP has cut the graph" in declined.reason for declined in backend.declined) == (width > 24)


def fsdp2_with_the_loss_outside(mesh, reshards=False, loss=None):
    """As torchtitan does it."""
    twin = copy.deepcopy(model := Headed())
    model.head = torch.compile(model.head, backend=Probe(drop_logits=True))
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model.head, mesh=mesh, reshard_after_forward=reshards)
    fully_shard(model, mesh=mesh)
    with (
        pytest.raises(RuntimeError, match=r"reshard_after_forward.*drop_logits")
        if reshards
        else contextlib.nullcontext()
    ):
        with_the_loss_outside(model, twin, loss=loss)


def tensor_parallel_model(mesh):
    twin, done = copy.deepcopy(model := Model(tied=False)), Probe()
    plan = {"head": ColwiseParallel(output_layouts=Replicate()), "layers.*.down": RowwiseParallel()}
    parallelize_module(model, mesh, plan | {f"layers.*.{name}": ColwiseParallel() for name in ("gate", "up")})
    assert_trains_alike(model, torch.compile(model, backend=done, fullgraph=True), twin, own_rows=False)
    assert done.families == ["gate", "gate", "logsumexp"], done.declined


def cross_entropy(z, y, temperature):
    return F.cross_entropy(z.float().flatten(0, 1), y.flatten())


def everything(z, y, temperature):
    z = 5 * torch.tanh(z / temperature)
    weights = torch.linspace(0.5, 2, VOCABULARY)
    smoothed = F.cross_entropy(z.flatten(0, 1), y.flatten(), weights, reduction="none", label_smoothing=0.1)
    return smoothed, z.logsumexp(-1), -(z.softmax(-1) * z.log_softmax(-1)).sum(-1), z.argmax(-1)


def picked(z, y, temperature):
    return z[:, 1:].logsumexp(-1) - z[:, 1:].gather(-1, y[:, 1:, None].clamp(min=0))[..., 0]


def compare_head(fn, placed, backend, bias=None, context=contextlib.nullcontext, **compiling):
    """`fn(x, weight, bias, y, temperature)`, with the first three as `placed` makes them."""
    y = torch.randint(19 if bias is not None else VOCABULARY, (2, 6)).masked_fill(torch.rand(2, 6) < 0.3, -100)
    bias = torch.randn(VOCABULARY) if bias is None else bias
    given, runs = (torch.randn(2, 6, DEPTH), torch.randn(VOCABULARY, DEPTH), bias), []
    compiled = torch.compile(fn, backend=backend, fullgraph=True, **compiling)
    for call, tensors in ((compiled, placed(*given)), (fn, given)):
        *tensors, temperature = (t.requires_grad_() for t in (*tensors, torch.tensor(4.0)))
        with context() if call is not fn else contextlib.nullcontext():
            outputs = call(*tensors, y, temperature)
            outputs = [whole(out) for out in (outputs if isinstance(outputs, tuple) else [outputs])]
            sum(out.square().sum() for out in outputs).backward()
        runs.append([*outputs, *(whole(t.grad) for t in (*tensors, temperature) if t.grad is not None)])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


def placing(mesh, *placements):
    return lambda *tensors: [distribute_tensor(t.clone(), mesh, [p]) for t, p in zip(tensors, placements, strict=True)]


def sharded_head(mesh, loss, gathers=True, of_x=None, **options):
    def fn(x, w, b, y, temperature):
        z = F.linear(x.redistribute(placements=[Replicate()]) if isinstance(x, DTensor) else x, w, b)
        return loss(whole(z) if gathers else z, y, temperature)

    done = Probe()
    compare_head(fn, placing(mesh, of_x or Replicate(), Shard(0), Shard(0)), done, **options)
    (rewrite,) = done.rewrites
    assert "sharded over 2 ranks" in rewrite.detail
    values = [node.meta.get("val") for graph in done.graphs for node in graph.nodes]
    shapes = {tuple(map(int, t.shape)) for t in values if isinstance(t, torch.Tensor) and t.ndim > 1}
    assert not [shape for shape in shapes if DEPTH not in shape and {18, 19, VOCABULARY} & set(shape)], "logits"


def sharded_head_through_inductor(mesh):
    def fn(x, w, b, y, temperature):
        return cross_entropy(F.linear(x, w, b), y, temperature)

    with expecting("logsumexp"):
        compare_head(fn, placing(mesh, Replicate(), Shard(0), Shard(0)), FORCED, context=loss_parallel)


def other_placements(mesh, of_x, of_weight):
    def fn(x, w, b, y, temperature):
        return whole((x @ w.T).logsumexp(-1))

    done = Probe()
    compare_head(fn, placing(mesh, of_x, of_weight, Replicate()), done)
    (declined,) = done.declined
    assert not done.rewrites and "must be sharded over the vocabulary" in declined.reason


def bad_labels(mesh, labels, message):
    x, w = placing(mesh, Replicate(), Shard(0))(torch.randn(2, DEPTH), torch.randn(VOCABULARY, DEPTH))
    compiled = torch.compile(lambda x, w, y: F.cross_entropy(whole(x @ w.T), y), backend=Probe())
    with pytest.raises((IndexError, RuntimeError), match=message):
        compiled(x, w, torch.tensor(labels[dist.get_rank()]))


CHECKS = {
    "ddp": ddp,
    "ddp that cuts the graph": partial(ddp_with_many_buckets, splits=True),
    "ddp that is told not to": partial(ddp_with_many_buckets, splits=False),
    "ddp with unused logits": partial(ddp_that_looks_for_unused_parameters, drop_logits=False),
    "ddp with dropped logits": partial(ddp_that_looks_for_unused_parameters, drop_logits=True),
    "ddp that cuts the graph, with the loss outside": partial(ddp_with_the_loss_outside, width=17000, bucket_cap_mb=1),
    "ddp that looks for unused parameters, with the loss outside": partial(
        ddp_with_the_loss_outside, find_unused_parameters=True
    ),
    "ddp of a static graph, with the loss outside": partial(
        ddp_with_the_loss_outside, static_graph=True, stay_dropped=[False, True, True, True]
    ),
    "fsdp2 with the loss outside": fsdp2_with_the_loss_outside,
    "fsdp2 with the loss compiled apart": partial(
        fsdp2_with_the_loss_outside, loss=partial(torch.compile, backend="aot_eager", fullgraph=True)
    ),
    "fsdp2 that frees the head before the loss": partial(fsdp2_with_the_loss_outside, reshards=True),
    "fsdp2": fsdp2,
    "fsdp2 that frees the head after the forward": partial(fsdp2, reshard_after_forward=True),
    "fsdp2 with the head as a unit of its own": fsdp2_with_the_head_apart,
    "a tensor-parallel model": tensor_parallel_model,
    "gathered logits": partial(sharded_head, loss=cross_entropy),
    "loss_parallel, with tokens sharded too": partial(
        sharded_head, loss=cross_entropy, gathers=False, of_x=Shard(1), context=loss_parallel
    ),
    "loss_parallel through Inductor": sharded_head_through_inductor,
    "logsumexp of a DTensor": partial(sharded_head, loss=lambda z, *_: z.logsumexp(-1), gathers=False),
    "every statistic": partial(sharded_head, loss=everything),
    "dynamic shapes": partial(sharded_head, loss=cross_entropy, dynamic=True),
    "picked logits of sliced rows": partial(sharded_head, loss=picked),
    "a shard that is banned throughout": partial(
        sharded_head, loss=cross_entropy, bias=torch.zeros(VOCABULARY).index_fill(0, torch.arange(19, 37), -torch.inf)
    ),
    "sharded tokens": partial(other_placements, of_x=Shard(0), of_weight=Replicate()),
    "a sharded depth": partial(other_placements, of_x=Shard(2), of_weight=Shard(1)),
    "a label outside the vocabulary": partial(bad_labels, labels=[[0, VOCABULARY]] * 2, message="out of bounds"),
    "labels that differ": partial(bad_labels, labels=[[0, 1], [0, 30]], message="must have the same labels"),
}


def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=3), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            check(mesh)
            failure = None
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        print(json.dumps([name, failure]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

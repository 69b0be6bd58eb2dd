"""`ops.linear_log_probs`."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, assert_agrees, labels, normal, up, without_codegen
from support.losses import V, head

from inductor_ext.kernels.loss.spec import Keeps, Spec
from inductor_ext.kernels.specs import decode
from inductor_ext.ops import linear_log_probs

pytestmark = pytest.mark.every_release


def plain(x, w, y, b=None, *, temperature=1.0, mask=None, softcap=None, return_entropy=False):
    z = up(F.linear(x, w, b))
    z = softcap * (z / softcap).tanh() if softcap else z
    log_p = (z / (temperature[..., None] if torch.is_tensor(temperature) else temperature)).log_softmax(-1)
    results = log_p.gather(-1, y.clamp_min(0)[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    results = results if mask is None else tuple(result.where(mask, 0.0) for result in results)
    return results if return_entropy else results[0]


def agrees(call, *inputs, wrap=lambda fn: fn, **options):
    assert_agrees(wrap(lambda *it: call(linear_log_probs, *it)), lambda *it: call(plain, *it), *inputs, **options)


def everything(op, x, w, b, y, t):
    return op(x, w, y, b, temperature=t, mask=y >= 0, softcap=5.0, return_entropy=True)


def each_tokens():
    return torch.rand(2, 19, device=DEVICE) + 0.5


def test_in_the_kernels():
    agrees(lambda *it: everything(*it)[0], *head(torch.bfloat16), each_tokens())


@pytest.mark.usefixtures("without_kernels")
class TestWithoutKernels:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_temperatures(self, dtype):
        for temperature in (1.0, 0.7, torch.tensor(0.7, device=DEVICE, requires_grad=True), each_tokens()):
            agrees(everything, *head(dtype), temperature)

    def test_a_frozen_head_under_autocast(self):
        def call(op, x, w, b, y):
            with torch.autocast(DEVICE, torch.bfloat16):
                return op(x, w.detach(), y.clamp_min(0), temperature=2).mul_(2)

        agrees(call, *head(), precision=torch.bfloat16)

    def test_compiled(self):
        def wrap(fn):
            return torch.compile(fn, backend=without_codegen, fullgraph=True, dynamic=True)

        agrees(everything, *head(), each_tokens(), wrap=wrap)

    def test_the_likeliest_class_and_a_masked_tokens_temperature(self):
        x, w, b, y = head()
        log_p, top = linear_log_probs(x, w, y, b, mask=y >= 0, temperature=(y >= 0).float(), return_argmax=True)
        assert torch.equal(top, F.linear(x, w, b).argmax(-1).where(y >= 0, 0))
        assert all(it.isfinite().all() for it in (log_p, *torch.autograd.grad(log_p.sum(), (x, w, b))))

    def test_a_banned_class_leaves_the_entropy_finite(self):
        x, w, y = normal(5, 8), normal(V, 8), labels(5, classes=V - 1)
        b = F.pad(x.new_zeros(V - 1), (0, 1), value=-torch.inf)
        got = linear_log_probs(x, w, y, b, return_entropy=True)
        torch.testing.assert_close(got, plain(x, w[:-1], y, return_entropy=True))

    @pytest.mark.parametrize(
        ("frozen", "options", "keeps"),
        [
            (False, {"return_entropy": True}, Keeps(exponentials=True, all_rows=True)),
            (False, {"workspace": 128 << 20}, Keeps(exponentials=True)),
            (True, {}, Keeps(input_gradient=True)),
        ],
    )
    def test_the_backward_need_not_recompute(self, frozen, options, keeps):
        (x, w, _, y), graphs = head(), []
        compiled = torch.compile(linear_log_probs, backend=lambda *it: without_codegen(*it, graphs), fullgraph=True)
        compiled(x, w.requires_grad_(not frozen), y, mask=y >= 0, **options)
        (call,) = graphs[0].find_nodes(op="call_function", target=torch.ops.inductor_ext.linear_statistics.default)
        assert decode(Spec, call.args[-2]).keeps == keeps


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda y: {"temperature": 0}, ValueError, "temperature must be positive"),
        (lambda y: {"temperature": "hot"}, TypeError, "temperature must be a number"),
        (lambda y: {"temperature": y[0].float()}, ValueError, "a temperature for each token must have shape"),
        (lambda y: {"temperature": y.float().requires_grad_()}, ValueError, "cannot require a gradient"),
        (lambda y: {"mask": y}, TypeError, "mask must be boolean"),
        (lambda y: {"mask": y[0] > 0}, ValueError, "mask must have shape"),
        (lambda y: {"target": y.float()}, TypeError, "integer class indices"),
        (lambda y: {"target": y[0]}, ValueError, "target must have shape"),
    ],
)
def test_bad_arguments(options, error, message):
    x, w, _, y = head()
    with pytest.raises(error, match=f"linear_log_probs: .*{message}"):
        linear_log_probs(x, w, **{"target": y} | options(y))

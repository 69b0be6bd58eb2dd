"""Write random programs near the gates, losses and Sinkhorn loops, as Python source. `differential.py` runs them."""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import up
from torch.utils.checkpoint import checkpoint


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * -0.5


def tripled(grad):
    return grad * 3


def magic(t):
    """Adding this and subtracting it rounds to an integer, in the float64 reference too."""
    return 1.5 * 2**52 if t.dtype == torch.float64 else 1.5 * 2**23


NAMES = {
    "torch": torch,
    "F": F,
    "up": up,
    "checkpoint": checkpoint,
    "Scaled": Scaled,
    "tripled": tripled,
    "magic": magic,
}

# In these templates, {t} is a tensor, {c} a positive number, {big} and {tiny} extreme ones, and {d} one of the last two
# axes.
ALIASES = [
    *("{t}.view({t}.shape)", "{t}.flatten().view({t}.shape)", "{t}[...]", "{t}[None][0]", "{t}.clone()"),
    *("{t}.unsqueeze({d}).squeeze({d})", "{t}.contiguous()", "{t}.transpose(0, -1).transpose(-1, 0)"),
    *("{t}.transpose(0, -1).contiguous().transpose(0, -1)", "{t}.expand({t}.shape)", "{t}.narrow(0, 0, len({t}))"),
    *("up({t}).to({t}.dtype)", "{t}.double().to({t}.dtype)", "{t}.to({t}.dtype)", "F.dropout({t}, 0.5, False)"),
    *(
        "{t}[None].unbind()[0]",
        "{t}.split(len({t}))[0]",
        "{t}.chunk(1, -1)[0]",
        "{t}.unflatten(-1, (1, -1))[..., 0, :]",
    ),
]
CHANGES = [
    *("{t}.flip(-1)", "{t}.roll(1, 0)", "{t}.transpose(0, -1).reshape({t}.shape)", "{t}[:1].expand({t}.shape)"),
    *("{t}.view(-1, *{t}.shape[:1]).t().reshape({t}.shape)", "{t}[..., :1].expand({t}.shape)"),
    *("{t} * {c}", "{t} + {c}", "{t} / {c}", "{t}.abs()", "{t}.clamp(max={c})", "torch.add({t}, {t}, alpha={c})"),
    *("{t}.detach()", "{t}.data", "Scaled.apply({t})", "{t} + ({t}.tanh() - {t}).detach()", "{t}.detach() * {t}"),
    *("up({t})", "{t}.bfloat16().to({t}.dtype)"),
]
EFFECTS = [
    *("{t}.mul_({c})", "{t} += {c}", "{t}[0] = {c}", "{t}[..., -1] *= {c}", "{t}.view(-1)[1:3].fill_({c})"),
    *("{t}.clamp_(max={c})", "{t}.data.mul_({c})", "{t}.detach().add_({c})", "{t}.copy_({t}.flip(0))"),
    *("with torch.no_grad(): {t}.mul_({c})", "torch._foreach_mul_([{t}], {c})", "{t}.transpose(0, -1)[0].add_({c})"),
    *("if {t}.requires_grad: {t}.register_hook(tripled)",) * 3,
    *("{t}.detach_()", "{t}.unsqueeze_(0).squeeze_(0)"),
]
USES = ["{t}", "{t}", "{t}.detach()", "{t}.sum()", "{t}.square().mean(-1)", "{t}[0]", "{t}.amax()", "{t}.tanh()"]
ACTIVATIONS = [
    *("F.gelu({t})", "F.gelu({t}, approximate='tanh')", "F.silu({t})", "{t}.sigmoid()", "F.relu({t}).square()"),
    *("F.leaky_relu({t}, {c})", "F.elu({t}, {c})", "F.mish({t})", "F.softplus({t}, beta={c})", "F.hardswish({t})"),
    *("{t} * torch.sigmoid({c} * {t})", "0.5 * {t} * (1 + torch.erf({t} * {c}))", "F.silu({t}, inplace=True)"),
    *("torch.where({t} > 0, {t}, {t}.expm1())", "{t}.clamp(-{c}, {c})", "{t}.relu_()", "{t}.softmax({d})"),
]
TRANSFORMS = [
    *("{c} * torch.tanh({t} / {c})", "{t} / {c}", "{t} * -{c}", "{t}.clamp(-{c}, {c})", "{t}.div_({c})"),
    *("up({t})", "up({t})", "{t}.sigmoid() * {c}", "{t} - {t}.amax({d}, keepdim=True)"),
]
# What goes wrong if its arithmetic is reordered, or its gradient taken in another way than autograd's.
DELICATE = [
    # guards
    *("torch.log(1 - {t}.sigmoid() + {tiny})", "torch.log({t}.sigmoid() + {tiny})", "{t} / ({t}.abs() + {tiny})"),
    *("(1 - {t}.tanh().square() + 1e-6).log()", "({t}.square() + {tiny}).sqrt()", "{t}.relu().add({tiny}).log()"),
    *("-torch.log(1 - torch.exp(-{t}.abs()) + {tiny})", "{t}.sigmoid().clamp({tiny}, 1 - 1e-6).log()"),
    *("(({t} > 0) * -1.0 + 1 + {tiny}).log() * {t}", "(1 + {t}.erf() + 1e-6).log()", "({t}.erfc() + {tiny}).log()"),
    # huge and tiny constants
    *("({t} + magic({t})) - magic({t}) + {t} * 0.5", "({t} * 4 + magic({t}) - magic({t})) * {t}"),
    *("(({t} - 1) * 1e4).sigmoid()", "({t} - 1) * {big} / {big}", "{t} * {tiny} * {big}", "({t} * {big}).tanh()"),
    *("(({t} * 1e-20) * ({t} * 1e-10)) * 1e30", "({t} * 1e18).square() * 1e-36", "{t} + 1000", "{t} * 30"),
    *("({t} * 1e30).clamp(-1, 1) * {t}", "{t}.lerp(torch.full_like({t}, {big}), 0.0)"),
    # saturation
    *("((e := {t}.clamp(max=60).exp()) / (1 + e)) ** 2", "(e := {t}.clamp(max=80).exp()) / (1 + e)"),
    *("{t}.clamp(-80, 80).exp().log()", "(1 + {t}.tanh()) * {t}", "{t}.clamp(max=80).exp().log1p()"),
    *("{t}.clamp(max=40).exp().pow(-2).clamp(max=9)", "({t} * {big}).asinh()", "F.softsign({t} * {big})"),
    # masks
    *("{t} + (({t} > 0).to({t}.dtype) - 1) * {big}", "{t} + (1 - ({t} > -{c}).to({t}.dtype)) * -{big}"),
    *("{t} + (({t} < {c}).long() - 1) * {big}", "{t}.masked_fill({t} > {c}, -{big})", "{t} * (({t} > 0) & ({t} < 2))"),
    *("{t}.masked_fill({t} < -{c}, -torch.inf)", "torch.where({t} > -1, {t}, torch.finfo({t}.dtype).min)"),
    *("{t} * (({t} > 0).to(torch.uint8) - 1)", "{t} * (({t} > 0) + ({t} > 1))", "{t} * ({t}.clamp(max=0.1) == 0.1)"),
    *("{t} * torch.full_like({t}, 2.5, dtype=torch.int32)", "{t} - {t}.clamp(-99, 99).long()"),
    # kinks
    *("{t}.abs()", "{t}.clamp(min={c})", "torch.maximum({t}, -{t})", "torch.minimum({t}, {t} * {t})", "F.relu6({t})"),
    *("{t}.clamp(max={t} * {t})", "F.hardtanh({t})", "F.softshrink({t})", "{t}.sign() * {t}", "F.hardsigmoid({t})"),
    # infinite slopes
    *("{t}.relu().sqrt()", "({t} - {c}).relu() ** 0.3", "{t}.clamp(min=0) ** 0.7", "{t}.clamp(min={tiny}).rsqrt()"),
    *("torch.where({t} > 0, {t}, 0).sqrt()", "torch.where({t} > 0, {t}, 1).log()", "F.hardshrink({t}).abs() ** 1.5"),
]
JOINS = ["{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "{} / (1 + ({}).abs())"]
KINKS = torch.tensor([0, 0, 0, 1, -1, 0.5, -0.5, 2, 3, -3, 6])


class Input(NamedTuple):
    shape: tuple[int, ...]
    kind: str  # "normal", "kinks", "near one", "positive", "labels", "mask" or "number"
    scale: float  # for labels, the number of classes
    grad: bool
    layout: str


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.unrest = self.random.choice([0.03, 0.08, 0.15, 0.3])  # how often a step is disturbed
        self.delicacy = self.random.choice([0, 0, 0.3, 0.6, 0.9])  # how often a step or an input is delicate
        if self.delicacy:
            self.unrest /= 3
        self.inputs, self.lines, self.tensors, self.outputs = {}, [], [], []

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def fill(self, template, t):
        c = self.given(kind="number") if "{c}" in template and self.chance(0.1) else self.pick(0.5, 0.75, 1.0, 1.5, 2.0)
        big, tiny = self.pick(1e4, 1e9, 1e9, 1e30), self.pick(1e-6, 1e-8, 1e-8, 1e-12, 1e-30)
        return template.format(t=t, c=c, big=big, tiny=tiny, d=self.pick(-1, -2))

    def delicate(self, t):
        """Perhaps some delicate functions of a tensor, one after another or side by side."""
        for share in (1, 0.3):
            if self.chance(self.delicacy * share):
                first, second = (self.fill(self.pick(*pool), t) for pool in (DELICATE, DELICATE + ACTIVATIONS[:10]))
                t = self.let(self.pick(*JOINS).format(f"({first})", f"({second})") if self.chance(0.15) else first)
        return t

    def size(self):
        """Sizes often coincide, so that a wrong axis still runs."""
        return self.pick(4, 4, 4, 6, 6, 6, 8, 5, 18, 1)

    def given(self, *shape, kind="normal", scale=1.0):
        name, layout = f"i{len(self.inputs)}", self.pick(*["dense"] * 5, "transposed", "sliced")
        if kind == "normal" and shape and self.chance(self.delicacy / 2):
            kind, scale = self.pick(("normal", scale * 10), ("normal", scale * 30), ("kinks", 1), ("near one", 1))
        floats = kind not in ("labels", "mask", "number")
        self.inputs[name] = Input(shape, kind, scale, floats and self.chance(0.8), layout)
        if not floats or not shape:
            return name
        self.tensors.append(name)
        if self.chance(0.2):  # A leaf cannot be written to.
            return self.let(self.fill(self.pick("{t} * 1", "{t} * 1", self.pick(*ALIASES)), name))
        return name

    def let(self, expression, calm=False):
        """A statement, and perhaps something that a matcher could trip over. Returns the name to go on with."""
        name, unrest = f"t{len(self.lines)}", 0 if calm else self.unrest
        self.lines.append("with torch.no_grad(): " * self.chance(unrest / 8) + f"{name} = {expression}")
        self.tensors.append(name)
        while self.chance(unrest):
            earlier = self.pick(name, *self.tensors[-4:], self.pick(*self.tensors))
            if (kind := self.random.random()) < 0.3:
                name = self.let(self.fill(self.pick(*ALIASES), name), calm=True)
            elif kind < 0.5:
                name = self.let(self.fill(self.pick(*CHANGES), name), calm=True)
            elif kind < 0.75:
                self.affect(earlier)
            elif kind < 0.8:  # a view for later writes to go through
                self.let(self.fill(self.pick(*ALIASES), earlier), calm=True)
            else:
                self.outputs.append(self.let(self.fill(self.pick(*USES), earlier), calm=True))
        return name

    def affect(self, t):
        effect = self.pick(*EFFECTS)
        if "hook" in effect:  # Eager crashes at a hook on a view whose history is out of date. This renews it.
            self.lines.append(f"_ = {t}.is_leaf")
        self.lines.append(self.fill(effect, t))

    def axis(self, meant):
        return self.pick(-1, -2, 0) if self.chance(self.unrest / 2) else meant

    def linear(self, x, depth, width):
        z = self.base(x, depth, width)
        while min(depth, width) > 2 and self.chance(0.2):
            rank = self.pick(1, 2, 2)
            low = self.base(
                self.let(self.fill(self.pick(*ALIASES, *CHANGES), x)) if self.chance(0.3) else x, depth, rank, 0.1
            )
            low = self.let(self.fill("{t} * {c}", low)) if self.chance(0.2) else low
            term = self.let(
                self.fill(self.pick("{t} * {c}", "{t} / {c}", "-{t}", "{t}"), self.base(low, rank, width, 0.1))
            )
            sums = f"{z} + {term}", f"{term} + {z}", f"{z} - {term}", f"{z}.add_({term})", f"{term}.add_({z})"
            z = self.let(self.pick(*sums, f"(up({z}) + {term}).to({z}.dtype)"))
        return z

    def base(self, x, depth, width, biased=0.3):
        bias, scale = self.given(width) if self.chance(biased) else None, depth**-0.5
        if self.chance(0.25):
            z = self.let(f"{x} @ {self.given(depth, width, scale=scale)}")
        else:
            w = self.given(width, depth, scale=scale)
            if self.chance(0.6):
                return self.let(f"F.linear({x}, {w}, {bias})")
            z = self.let(self.pick(f"{x} @ {w}.T", f"torch.einsum('...d,vd->...v', {x}, {w})"))
        return z if bias is None else self.let(self.pick(f"{z} + {bias}", f"{z}.add_({bias})", f"{z} - {bias}"))

    def gate(self, x, depth):
        """Returns a tensor and the size of its last axis, as does `sinkhorn`."""
        width, form = self.size(), self.pick("two", "two", "halves", "alternate", "glu", "bare", "ungated")
        if form in ("halves", "alternate", "glu"):
            both = self.linear(x, depth, 2 * width)
            axis = self.axis(-1)
            halves = (f"chunk(2, {axis})", f"split({width}, {axis})", f"unflatten(-1, (2, -1)).unbind({axis - 1})")
            cut = self.pick(*halves) if form == "halves" else f"unflatten(-1, (-1, 2)).unbind({axis})"
            parts = [f"{both}.{cut}[{at}]" for at in (0, 1)]
            if form == "alternate" and self.chance(0.6):
                parts = [f"{both}[..., {at}::2]" for at in (0, 1)]
            a, b = (both, None) if form == "glu" else map(self.let, parts[:: self.pick(1, -1)])
        elif form == "bare":
            a, b, width = x, self.let(self.pick(f"{x}.flip(0)", f"{x}.cos()", x)), depth
        else:
            a, b = self.linear(x, depth, width), self.linear(x, depth, width) if form == "two" else None
        h = self.delicate(a)
        if h == a or form == "glu" or self.chance(0.4):
            h = self.let(f"F.glu({h}, {self.axis(-1)})" if form == "glu" else self.fill(self.pick(*ACTIVATIONS), h))
        if self.chance(0.1):
            h = self.let(f"{h} / {h}.shape[0]")
        if b is not None:
            b = self.delicate(b) if self.chance(0.3) else b
            b = self.let(self.fill(self.pick(*ACTIVATIONS, "{t} + {c}"), b)) if self.chance(0.2) else b
            h = self.let(self.pick(f"{h} * {b}", f"{b} * {h}", f"{h} * {b}", f"{h}.mul_({b})", f"{h} + {b}"))
        if self.chance(0.15):
            h = self.let(f"{h} * {self.given(*self.pick((), (width,)))}")
        return (self.linear(h, width, depth), depth) if self.chance(0.7) else (h, width)

    def loss(self, x, depth, rows):
        classes = self.pick(depth, rows[-1], 7, 19, 40)
        if self.chance(0.12):
            return self.chunked_loss(x, depth, rows, classes)
        z = self.linear(x, depth, classes)
        z = self.with_operand(z, rows, classes) if self.chance(0.25) else z
        teacher = self.teacher(x, depth, rows, classes) if self.chance(0.35) else None
        for _ in range(self.pick(0, 0, 1, 2)):
            learned = self.chance(0.2)
            z = self.let(f"{z} * {self.given()}.exp()" if learned else self.fill(self.pick(*TRANSFORMS), z))
        z = self.delicate(z) if self.chance(0.7) else z
        if classes > 2 and self.chance(0.1):
            cuts = ("[..., 1:]", "[..., :-1]", f".split([1, {classes - 1}], -1)[1]", f".split({classes - 1}, -1)[0]")
            teacher = teacher and self.let(teacher + self.pick(*cuts))
            z, classes = self.let(z + self.pick(*cuts)), classes - 1
        y = self.given(*rows, kind="labels", scale=classes)
        if rows[-1] > 1 and self.chance(0.25):
            cuts = ("[..., :-1, :]", f".split({rows[-1] - 1}, -2)[0]", ".tensor_split([1], -2)[1]")
            z, y = self.let(z + self.pick(*cuts)), f"{y}[..., 1:]"
            teacher = teacher and self.let(teacher + self.pick(*cuts))
        if len(rows) > 1 and rows[0] > 1 and self.chance(0.2):
            cut = self.pick(".chunk(2)[0]", ".chunk(2)[1]", ".unbind()[1]", "[-1]", "[::2]")
            z, y, teacher = self.let(z + cut), y + cut, teacher and self.let(teacher + cut)
        losses = self.divergences(z, teacher, y, classes) if teacher else self.row_losses(z, y, classes)
        for _ in range(self.pick(0, 0, 0, 1)):
            losses = self.let(
                self.fill(self.pick("{t}.square()", "{t} * (1 - (-{t}).exp())", "{t}.clamp(max=2)"), losses)
            )
        losses = self.delicate(losses) if self.chance(0.6) else losses
        if self.chance(0.2 + self.delicacy / 4):
            weights = self.pick(f"({y} > 1)", f"({y} > 1)", f"torch.full_like({y}, 2.5)", f"({y}.clamp(min=0) + 1)")
            step = self.pick("{t} * {w}", "{t} * {w}", "{t}.masked_fill({w} == 0, 0.5)", "{t}.where({w} > 0, 0)")
            losses = self.let(step.format(t=losses, w=f"{weights}.view({losses}.shape)"))
        total = self.pick("{t}", "{t}.mean()", "{t}.sum()", "{t}.sum() / {c}", "{t}.sum(-1).square().sum()")
        total = self.let(total.format(t=losses, c=3), calm=True)
        if self.chance(0.2):
            total = self.let(f"{total} + 0.1 * {z}.logsumexp({self.axis(-1)}).square().mean()", calm=True)
        if self.chance(0.2):
            others = self.pick(y, y, f"{y}.flip(-1)", f"{y}.clamp(min=1)", f"{y}.masked_fill({y} < 0, 0)")
            total = self.let(f"{total} + {self.row_losses(z, others, classes)}.mean()", calm=True)
        z = self.delicate(z) if self.chance(0.3) else z
        self.outputs += [total, *[z] * self.chance(0.25), *[f"{z}.amax(-1).detach()"] * self.chance(0.1)]
        metrics = (losses, f"{z}.detach().mean()", f"{z}.mean()", f"{z}.logsumexp(-1).mean()")
        self.outputs += [self.pick(*metrics)] * self.chance(0.2)

    def with_operand(self, z, rows, classes):
        """A value for each row or each column, or a mask by index."""
        shape = self.pick((*rows, 1), (rows[-1], 1), (classes,), (1, classes))
        at = [f"torch.arange({size}, device={z}.device)" for size in (rows[-1], classes)]
        vector = self.given(*shape, kind="positive") + ".detach()" * self.chance(0.6)
        masks = f"{at[0]}[:, None] == {at[1]}", f"{at[0]}[:, None] + 2 < {at[1]}", self.given(*shape, kind="mask")
        identity = f"torch.eye({rows[-1]}, {classes}, device={z}.device, dtype={z}.dtype)"
        forms = (
            f"{z} / {vector}",
            f"{z} + {vector}",
            f"{z} - 3 * {identity}",
            f"{z}.masked_fill({self.pick(*masks)}, -2)",
        )
        return self.let(self.pick(*forms))

    def teacher(self, x, depth, rows, classes):
        if self.chance(0.3):
            z = self.given(*rows, classes)
        else:
            z = self.linear(*self.pick((x, depth), (self.given(*rows, 5), 5)), classes)
        z = self.let(self.fill(self.pick(*TRANSFORMS), z)) if self.chance(0.4) else z
        return self.let(f"{z}.detach()") if self.chance(0.6) else z

    def divergences(self, z, teacher, y, classes):
        ours, theirs = (self.let(f"{it}.log_softmax({self.axis(-1)})") for it in (z, teacher))
        if self.chance(0.2):
            picks = self.let(f"({y}.abs()[..., None] + torch.arange(3, device={y}.device) // 2) % {classes}", calm=True)
            ours, theirs = (self.let(f"{it}.gather(-1, {picks})") for it in (ours, theirs))
            self.outputs += [ours] * self.chance(0.3)
        first, second = self.pick((ours, theirs), (theirs, ours))
        mixture = self.pick(f"torch.logaddexp({ours}, {theirs})", f"torch.stack([{ours}, {theirs}]).logsumexp(0)")
        entries = self.pick(
            f"F.kl_div({first}, {second}, reduction='none', log_target=True)",
            f"F.kl_div({ours}, {theirs}.exp(), reduction='none')",
            f"{first}.exp() * ({first} - {mixture})",
            f"-{theirs}.exp() * {ours}",
            f"({first} - {second}).square()",
        )
        entries = self.let(entries + f" * ({y} > 1)[..., None]" * self.chance(0.2))
        return self.let(f"{entries}.{self.pick('sum', 'sum', 'mean')}({self.axis(-1)})")

    def chunked_loss(self, x, depth, rows, classes):
        w, y = self.given(classes, depth, scale=depth**-0.5), self.given(*rows, kind="labels", scale=classes)
        axis, of_logits = self.random.randrange(len(rows)), self.chance(0.5)
        whole, parts = self.let(f"{x} @ {w}.T") if of_logits else x, []
        for at in range(count := min(rows[axis], self.pick(2, 3))):
            piece = self.let(f"{whole}.tensor_split({count}, {axis})[{at}]")
            labels = f"{y}{'.flip(0)' * self.chance(0.1)}.tensor_split({count}, {axis})[{at}]"
            parts.append(self.row_losses(piece if of_logits else self.let(f"{piece} @ {w}.T"), labels, classes))
        sums, flat = (", ".join(f"{part}.{how}()" for part in parts) for how in ("sum", "flatten"))
        self.outputs.append(
            self.let(self.pick(f"sum([{sums}])", f"torch.stack([{sums}]).mean()", f"torch.cat([{flat}]).sum()"))
        )

    def row_losses(self, z, y, classes):
        index, axis = f"{y}.clamp(min=0)[..., None]", self.axis(-1)
        form = self.pick("entropy", "logsumexp", "by hand", "gather", "nll", "cross", "cross", "cross")
        if form == "logsumexp":
            return self.let(f"{z}.logsumexp({axis})")
        if form == "by hand":
            top = self.let(f"{z}.amax({axis}, keepdim=True)" + ".detach()" * self.chance(0.5))
            sums = self.let(f"{self.let(f'({z} - {top}).exp()')}.sum({self.axis(-1)}, keepdim=True)")
            return self.let(f"({sums}.log() + {top} - {z}.gather(-1, {index}))[..., 0]")
        if form != "cross":
            z = self.let(f"{z}.log_softmax({axis})")
        if form in ("gather", "nll") and self.chance(self.delicacy / 3):
            z = self.let(self.fill(self.pick("(1 - {t}.exp() + {tiny}).log()", "({t}.exp() + {tiny}).log()"), z))
        if form == "entropy":
            return self.let(f"-({self.let(f'{z}.exp()')} * {z}).sum({self.axis(-1)})")
        if form == "gather":
            return self.let(f"-{z}.gather({self.axis(-1)}, {index})[..., 0]")
        options = f"reduction={self.pick('mean', 'mean', 'sum', 'none', 'none')!r}"
        if self.chance(0.2):
            options += f", weight={self.given(classes, kind='positive')}.detach().to({z}.dtype)"
        if self.chance(0.15):
            y, options = f"{y}.clamp(min=0)", options + ", ignore_index=1"
        if form == "cross" and self.chance(0.25):
            options += f", label_smoothing={self.pick(0.1, 1.0)}"
        flat = self.let(f"{z}.reshape(-1, {classes})") if self.chance(0.8) else self.let(f"{z}.movedim(-1, 1)")
        call = "F.cross_entropy" if form == "cross" else "F.nll_loss"
        return self.let(f"{call}({flat}, {y}.reshape({flat}[:, 0].shape), {options})", calm="none" not in options)

    def sinkhorn(self, z, rows, columns):
        form = self.pick("log", "log", "linear", "linear", "potentials", "vectors")
        log, first = form in ("log", "potentials"), self.pick(0, 1)
        z = self.delicate(z) if self.chance(0.3) else z
        small = self.given(kind="number") + " * 0.01" if self.chance(0.15) else self.pick(0.01, 1e-6, 1e-12)
        z = (
            z
            if log
            else self.let(self.pick(f"{z}.exp()", f"{z}.softmax(-1) + {small}", f"{z}.sigmoid()", f"{z}.abs()"))
        )
        if self.chance(self.delicacy / 2):
            fill = self.pick(-1e4, -1e9, "-torch.inf") if log else self.pick(0, 1e-30)
            z = self.let(f"{z}.masked_fill({self.given(rows, columns, kind='mask')}, {fill})")
        if self.chance(self.delicacy / 3):
            z = self.let(f"{z} + {self.pick(-1000, 100)}" if log else f"{z} * {self.pick(1e-15, 1e15)}")
        eps = self.pick(None, 0.05, 2.0, self.given(kind="number")) if form == "potentials" else None
        number = self.pick(0.5, 0.5, 1e-6, 1e3, self.given(kind="number")) if self.delicacy else 0.5
        marginals = [
            self.pick(None, None, number, self.chance(0.9) and shape) for shape in ((rows, 1), (1, columns))
        ]  # fmt: skip
        marginals = [self.given(*m, kind="positive") if isinstance(m, tuple) else m for m in marginals]
        guard, spelling = (
            self.pick("", f" + {small}", f" + {small}", ".clamp(min=0.9)", f".clamp(min={small})"),
            self.pick(0, 1, 2),
        )
        vectors = [f"torch.{'zeros' if log else 'ones'}_like({z}[..., {part}])" for part in (":1", ":1, :")]
        for step in range(first, first + self.pick(2, 3, 4, 5, 6)):
            side, other = step % 2, vectors[1 - step % 2]
            axis, marginal = self.axis(-1 - side), marginals[side]
            guard = self.pick("", " + 0.1") if self.chance(self.unrest / 2) else guard
            if form == "log":
                sums = f"{z}.logsumexp({axis}, keepdim=True)"
                z = self.let([f"{z}.log_softmax({axis})", f"{z} - {sums}", f"{z}.sub_({sums})"][spelling])
                z = self.let(f"{z} + {marginal}") if marginal else z
            elif form == "linear":
                sums = self.let(f"{z}.sum({axis}, keepdim={not self.chance(self.unrest / 4)}){guard}")
                z = self.let([f"{z} / {sums}", f"{z} * {sums}.reciprocal()", f"{z}.div_({sums})"][spelling])
                z = self.let(f"{z} * {marginal}") if marginal else z
            elif eps:
                sums = self.let(f"{self.let(f'({other} - {z}) / {eps}')}.logsumexp({axis}, True)")
                vectors[side] = self.let(f"-{eps} * {sums}" + f" + {marginal}" * bool(marginal))
            elif form == "potentials":
                vectors[side] = self.let(f"{marginal or 0} - {self.let(f'{z} + {other}')}.logsumexp({axis}, True)")
            else:
                product = f"({other}.mT @ {z})" if side else f"({z} @ {other}.mT)"
                sums = self.let(product if spelling else f"({z} * {other}).sum({axis}, keepdim=True)")
                vectors[side] = self.let(f"{marginal or 1} / ({sums}{guard})")
        if eps:
            z = self.let(f"({vectors[0]} + {vectors[1]} - {z}) / {eps}")
        elif form in ("potentials", "vectors"):
            z = self.let((" + " if log else " * ").join([z, *vectors]))
        return self.let(f"{z}.exp()") if log and self.chance(0.4) else z, columns

    def body(self):
        rows, depth = (*self.pick((), (2,), (4,), (1,)), self.size()), self.size()
        x = self.given(*rows, depth)
        parts = self.pick("g", "g", "g", "l", "l", "l", "s", "s", "s", "gl", "gg", "sg", "gs", "sl", "ll")
        for part in parts:
            if part == "l":
                self.loss(x, depth, rows)
            else:
                x, depth = self.gate(x, depth) if part == "g" else self.sinkhorn(x, rows[-1], depth)
        self.outputs += [x] * (parts[-1] != "l")

    def source(self):
        self.body()
        if self.chance(self.unrest * 2):  # The backward runs after this.
            self.affect(self.pick(*self.tensors))
        names = ", ".join(self.inputs)
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(self.outputs)},"])
        if self.chance(0.08):
            outer = f"def program({names}):\n    return checkpoint(inner, {names}, use_reentrant=False)\n"
            return f"def inner({names}):\n{body}\n{outer}"
        return f"def program({names}):\n{body}"


def _values(given, shape):
    if given.kind == "labels":
        return torch.randint(given.scale, shape).masked_fill(torch.rand(shape) < 0.2, -100)
    if given.kind in ("mask", "positive"):
        return torch.rand(shape) < 0.2 if given.kind == "mask" else torch.rand(shape) + 0.5
    if given.kind == "kinks":
        return KINKS[torch.randint(len(KINKS), shape)]
    return 1 + 1e-4 * torch.randn(shape) if given.kind == "near one" else torch.randn(shape) * given.scale


def argument_for(given, dtype, device):
    if given.kind == "number":
        return 0.25 + int(torch.randint(12, ())) / 7
    shape = given.shape[::-1] if given.layout == "transposed" else given.shape
    shape = (*shape[:-1], shape[-1] + 3) if given.layout == "sliced" and shape else shape
    t = _values(given, shape)
    t = t.to(device, dtype if t.is_floating_point() else None)
    t = t.permute(*reversed(range(t.ndim))) if given.layout == "transposed" and shape else t
    return (t[..., 1:-2] if given.layout == "sliced" and shape else t).requires_grad_(given.grad)

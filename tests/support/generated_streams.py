"""Write random programs near a hyper-connection: the norm, the projection, the collapse and the mixing of streams."""

from support.generator import Writer

NORMS = [
    *("{t} * ({t}.square().mean(-1, True) + 1e-6).rsqrt()", "F.normalize({t}, dim=-1) * {c}"),
    *("F.rms_norm({t}, {t}.shape[-1:], eps=1e-5)", "{t} / ({t}.pow(2).sum({d}, True) + {c}).sqrt()", "{t}"),
]
COLLAPSES = ["({a}.unsqueeze(-1) * {x}).sum(-2)", "torch.einsum('...s,...sd->...d', {a}, {x})"]
MIXINGS = [
    *("{a} @ {x}", "{a}.mT @ {x}", "torch.einsum('...st,...sd->...td', {a}, {x})"),
    "({a}.unsqueeze(-1) * {x}.unsqueeze(-3)).sum(-2)",
]
BRANCHES = ["{a}.unsqueeze(-1) * {h}.unsqueeze(-2)", "torch.einsum('...d,...s->...sd', {h}, {a})"]


class StreamsWriter(Writer):
    def coefficients(self, x, streams, width):
        if self.chance(0.6):
            flat, depth, features = self.let(f"up({x}.flatten(-2))"), streams * width, streams * (streams + 2)
        else:
            flat, depth, features = self.let(f"up({x})"), width, streams + 2
        normed = self.let(self.fill(self.pick(*NORMS), flat))
        normed = self.let(f"{normed} * ({self.given(depth)} + 1)") if self.chance(0.3) else normed
        weight = self.given(depth, features, scale=depth**-0.5)
        products = self.let(f"{normed} @ up({weight})")
        return self.let(f"{products}.reshape(*{x}.shape[:-1], -1).sigmoid().to({x}.dtype)")

    def body(self):
        streams, width = self.pick(2, 4, 4), self.pick(6, 8, 18)
        x = self.given(*self.pick((4,), (2, 3), (2, 4)), streams, width)
        x = self.let(f"{x}.transpose(0, -2).contiguous().transpose(0, -2)") if self.chance(0.2) else x
        for _ in range(self.pick(1, 1, 2)):
            both = self.coefficients(x, streams, width)
            pre, post, mix = (self.let(f"{both}[..., {part}]") for part in ("0", "1", "2:"))
            h = self.let(self.pick(*COLLAPSES).format(a=pre, x=self.let(x)))
            h = self.let(self.fill(self.pick("{t}.tanh()", "{t}", "{t}.flip(-1) * {c}"), h))
            mixed = self.let(self.pick(*MIXINGS).format(a=mix, x=self.let(x)))
            branch = self.let(self.pick(*BRANCHES).format(a=post, h=h))
            x = self.let(self.pick(f"{mixed} + {branch}", f"{branch} + {mixed}", f"{mixed} - {branch}"))
        self.outputs.append(x)

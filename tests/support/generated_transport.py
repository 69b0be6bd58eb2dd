"""Write random programs near optimal transport's loops: potentials and scaling vectors, on a cost or on points."""

from support.generator import Writer

COSTS = [
    *("torch.cdist({x}, {y}) ** 2", "torch.cdist({x}, {y})", "torch.cdist({y}, {x}).mT", "1 - {x} @ {y}.mT"),
    *(
        "({x}.unsqueeze(-2) - {y}.unsqueeze(-3)).square().sum(-1)",
        "({x}.unsqueeze(-2) - {y}.unsqueeze(-3)).norm(dim=-1)",
    ),
    *("({x}.unsqueeze(-2) * {y}.unsqueeze(-3)).sum(-1)", "torch.einsum('...id,...jd->...ij', {x}, {y})"),
]
SHAPES = ["{t} / {c}", "{t}.clamp(min=0)", "({t}.relu() + 0.1).sqrt()", "{t}.tanh() * {t}", "{t} + {c}", "-{t}"]


class TransportWriter(Writer):
    def cost(self, batch, rows, columns):
        if self.chance(0.4):
            return self.delicate(self.given(*batch, rows, columns))
        features = self.pick(1, 2, 4, 6)
        x, y = (self.given(*self.pick(batch, batch, ()), size, features, scale=0.5) for size in (rows, columns))
        if self.chance(0.3):
            cost = self.let(f"-2 * {self.let(f'{x} @ {y}.mT')}")
            for norms in (f"{x}.square().sum(-1, True)", f"{y}.square().sum(-1).unsqueeze({self.axis(-2)})"):
                cost = self.let(self.pick(f"{cost} + {norms}", f"{cost}.add_({norms})", f"{norms} + {cost}"))
        else:
            cost = self.let(self.pick(*COSTS).format(x=x, y=y))
        while self.chance(0.3):
            cost = self.let(self.fill(self.pick(*SHAPES), cost))
        return cost

    def logsumexp(self, t, axis, written):
        if not written:
            return self.let(f"{t}.logsumexp({axis}, True)")
        top = self.let(self.pick(f"{t}.amax({axis}, True)", f"{t}.detach().max({axis}, True)[0]"))
        return self.let(f"{self.let(f'{t} - {top}')}.exp().sum({axis}, True).log() + {top}")

    def body(self):
        batch, rows, columns = self.pick((), (), (4,), (2, 4)), self.pick(4, 6, 27), self.pick(4, 6, 6)
        cost, shapes = self.cost(batch, rows, columns), ((rows, 1), (1, columns))
        weights = [self.given(*self.pick(batch, ()), *shape, kind="positive") for shape in shapes]
        form, masked = (
            self.pick("outside", "within", "accumulating", "vectors"),
            self.pick(*[""] * 6, "all", "read", "made"),
        )
        masks = [self.given(*batch, *shape, kind="mask") for shape in shapes] if masked else []
        hidden = self.let(f"{masks[0]} | {masks[1]} | {self.given(rows, columns, kind='mask')}") if masked else None
        fill = 0 if form == "vectors" else self.pick(-1e9, "-torch.inf", -1e9, -3.0)
        eps = self.pick(0.5, 2.0, "number", "positive")
        eps = self.given(kind=eps) if isinstance(eps, str) else eps
        decay, damping, written = self.pick(1, 1, 0.8), self.pick(1, 1, 0.7), self.chance(0.2)
        start = "ones" if form == "vectors" else "zeros"
        vectors = [f"torch.{start}_like({weight})" if self.chance(0.7) else weight for weight in weights]
        kernel = self.let(f"(-{cost} / {eps}).exp()") if form == "vectors" else None
        folded = self.let(f"{kernel} / {weights[0]}") if kernel and self.chance(0.3) else None
        guard, first = self.pick("", "", " + 1e-3", ".clamp(min=0.9)"), self.pick(0, 1)
        for step in range(first, first + self.pick(2, 3, 4, 6, 7, 9, 10)):
            side, now = step % 2, eps if decay == 1 else f"({eps} * {decay ** (step // 2)})"
            axis, own, other, weight = self.axis(-1 - side), vectors[side], vectors[1 - side], weights[side]
            if kernel:
                matrix, weight = (folded, 1) if folded and not side else (kernel, weight)
                sums = f"({other}.mT @ {matrix})" if side else f"({matrix} @ {other}.mT)"
                new = self.let(f"{weight} / ({self.let(sums)}{guard})")
                new = self.let(f"{new} ** {damping}") if damping != 1 else new
            else:
                terms = {"within": f" + {weights[1 - side]}.log()", "accumulating": f" + {own} / {now}"}
                logits = self.let(f"({other} - {cost}) / {now}{terms.get(form, '')}")
                if masked in ("all", "read"):
                    logits = self.let(f"{logits}.masked_fill({hidden if masked == 'all' else masks[1 - side]}, {fill})")
                new = self.let(f"-{now} * {self.logsumexp(logits, axis, written)}")
                new = new if form == "within" else self.let(f"{new} + {now} * {weight}.log()")
                new = self.let(f"{new} + {own}") if form == "accumulating" else new
                new = self.let(f"{damping} * {new}") if damping != 1 else new
            vectors[side] = self.let(f"{new}.masked_fill({masks[side]}, {fill})") if masked == "made" else new
        u, v = vectors
        plan = f"{u} * {kernel} * {v}" if kernel else f"(({u} + {v} - {cost}) / {eps}).exp()"
        if masked:
            u, v = (f"{vector}.masked_fill({mask}, 0)" for vector, mask in zip(vectors, masks, strict=True))
        self.outputs += [self.let(it, calm=True) for it in self.pick([u, v], [u, v], [v], [plan])]

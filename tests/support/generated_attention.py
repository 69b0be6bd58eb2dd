"""Write random programs near masked attention, most of whose masks are causal or one detail away from it."""

from support.generator import Writer

# {i} and {j} are the queries' and keys' places, {n} a small integer, and {ones} a matrix of True.
CAUSAL = [
    *("{j} <= {i}", "{i} - {j} > -1", "~({j} > {i})", "{ones}.tril()", "~{ones}.triu(1)", "{j} + {n} < {i} + {n} + 1"),
    *("2 * {j} <= 2 * {i} + 1", "({i} >= {j}) | ({j} < 0)", "{ones}.float().tril() != 0", "-{j} >= -{i}"),
]
OTHERS = [
    *("{j} <= {i} + {n}", "{j} < {i}", "{j} >= {i}", "{ones}.tril({n})", "{ones}.tril(-{n})", "{ones}.triu(-{n})"),
    *("({i} - {j}).abs() <= {n}", "{i} - {j} < {n} + 2", "{i} - {j} < 99", "{j} < {n}", "{i} != {n}", "{i} == {j}"),
    *("{i} // 2 >= {j} // 2", "({i} + {j}) % 3 > 0", "{j} <= 2 * {i}", "{j} <= {i}.flip(0)", "{j}.roll(1, -1) <= {i}"),
    *("({i} - {j}).to(torch.uint8) < 99", "{j} <= {i}[-1:]", "{j}[..., :1] <= {i}", "{j}.cumsum(-1) <= {i}"),
]
MASK_EFFECTS = [
    *("{t}[..., 0] = True", "{t}[..., -1, :].fill_(False)", "{t}.logical_not_()", "{t}.tril_({n})"),
    *("{t}.mT[..., :1, :].zero_()", "{t}.data[..., -1] = True", "{t} &= {t}.flip(-1)", "{t}.fill_(True)"),
]
MASK_VIEWS = ["{t}[None]", "{t}.clone()", "{t}.mT.contiguous().mT", "{t}[..., :1, :]", "{t}.mT", "{t}.flip(-2)"]
REPEATS = [
    *("{t}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)", "{t}.repeat_interleave(2, 1)") * 3,
    *("{t}[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)", "torch.cat([{t}, {t}], 1)"),
]
PENALTIES = ["-torch.inf", "-torch.inf", "torch.finfo({t}.dtype).min", "-1e9", "-1e4", "-2.0"]


class AttentionWriter(Writer):
    def places(self, tensor):
        at = self.let(f"torch.arange({tensor}.shape[-2], device={tensor}.device)", floats=False)
        if self.chance(0.3):
            change = self.pick(
                "{t} + 0", "{t}.int()", "({t} * 0 + 1).cumsum(0) - 1", "{t} + 1", "{t}[{t}]", "{t}[{t} - 1]"
            )
            at = self.let(change.format(t=at), floats=False)
        return at

    def let(self, expression, calm=False, floats=True):
        """Only floats are disturbed in the usual ways."""
        if floats:
            return super().let(expression, calm)
        self.lines.append(f"{(name := f't{len(self.lines)}')} = {expression}")
        return name

    def mask(self, q, k, batch, keys):
        rows, columns = self.places(q), self.places(k)
        ones = f"torch.ones({q}.shape[-2], {k}.shape[-2], dtype=torch.bool, device={q}.device)"
        words = {"i": f"{rows}[:, None]", "j": f"{columns}[None]", "ones": ones}

        def term(templates):
            return "(" + self.pick(*templates).format(n=self.pick(0, 1, 1, 2, 5), t=mask, **words) + ")"

        mask = None
        mask = self.let(term(CAUSAL if self.chance(0.7) else OTHERS), floats=False)
        if self.chance(0.25):
            mask = self.let(f"{mask} {self.pick('&', '&', '|')} {term(OTHERS + CAUSAL)}", floats=False)
        if self.chance(0.2):
            steps = self.pick(columns, columns, f"({columns} % 3)", f"({columns} * 2)")
            first = f"{steps}[:1] - {self.pick(1, 1, 2)}"
            document = self.let(f"(torch.diff({steps}, prepend={first}) != 1).cumsum(0)", floats=False)
            mask = self.let(f"{mask} & ({document}[{words['i']}] == {document}[{words['j']}])", floats=False)
        if self.chance(0.2):
            mask = self.let(f"{mask} & ~{self.given(batch, 1, 1, keys, kind='mask')}", floats=False)
        while self.chance(0.1 + self.unrest):
            changed = self.let(term(MASK_VIEWS), floats=False)
            if self.chance(0.5):
                self.lines.append(term(MASK_EFFECTS)[1:-1])
            mask = self.pick(mask, changed)
        return mask

    def additive(self, mask, like):
        penalty, keep = self.pick(*PENALTIES).format(t=like), f"{mask}.to({like}.dtype)"
        forms = (
            f"torch.zeros_like({keep}).masked_fill(~{mask}, {penalty})",
            f"torch.where({mask}, {keep} - 1, {penalty})",
        )
        return self.let(self.pick(*forms, *forms, f"{keep}.log()", f"(1 - {keep}) * -1e4"))

    def written_out(self, q, k, v, mask):
        scores = self.let(self.pick(f"{q} @ {k}.mT", f"torch.einsum('bhid,bhjd->bhij', {q}, {k})"))
        steps = ["{t} * 0.25", *["{t} / {c}"] * self.chance(0.3), *["({t} / {c}).tanh() * 2"] * self.chance(0.3), None]
        if self.chance(0.2):
            self.random.shuffle(steps)
        for step in steps:
            if step:
                scores = self.let(self.fill(step, scores))
            elif self.chance(0.5):
                scores = self.let(f"{scores} + {self.additive(mask, q)}")
            else:
                penalty = self.pick(*PENALTIES).format(t=scores)
                scores = self.let(f"{scores}.masked_fill{self.pick('', '_')}(~{mask}, {penalty})")
        weights = self.pick(f"{scores}.softmax({self.axis(-1)})", f"up({scores}).softmax(-1).to({v}.dtype)")
        weights = self.let(weights + ".mT" * self.chance(0.05))
        return self.let(self.pick(f"{weights} @ {v}", f"torch.einsum('bhij,bhjd->bhid', {weights}, {v})"))

    def body(self):
        self.delicacy, batch, shared, queries = 0, self.pick(1, 2), self.pick(1, 2), self.size()
        keys, repeats = queries if self.chance(0.7) else self.size(), self.chance(0.5)
        q = self.given(batch, shared * (1 + repeats), queries, 16)
        k, v = (self.given(batch, shared, keys, 16) for _ in range(2))
        if repeats:
            form = self.pick(*REPEATS)
            k, v = (self.let((self.pick(*REPEATS) if self.chance(0.1) else form).format(t=t)) for t in (k, v))
        mask = self.mask(q, k, batch, keys)
        for layer in range(self.pick(1, 1, 2)):
            if layer and self.chance(0.4):
                self.lines.append(self.pick(*MASK_EFFECTS).format(t=mask, n=1))
            if self.chance(0.4):
                q = self.written_out(q, k, v, mask)
            else:
                given = self.additive(mask, q) if self.chance(0.4) else mask
                call = self.pick("F.scaled_dot_product_attention(", "checkpoint(F.scaled_dot_product_attention, ")
                options = ", use_reentrant=False" if "checkpoint" in call else self.pick("", ", scale=0.1")
                q = self.let(f"{call}{q}, {k}, {v}, {given}{options})")
        self.outputs.append(q)

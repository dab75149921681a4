"""The source of a random program. Each of its functions gives a vector of three, of size near 1."""

from typing import NamedTuple

# `a` and `b` are vectors in scope, and `m.place(a)` is 0, 1 or 2. Capitals are Variables.
PLAIN = [
    "m.tanh({a} + {b})",
    "{a} * m.sin({b})",
    "m.sin({a}) + m.constant({b}) / 2",
    "m.sort(m.sin({a}) + m.RAMP)",
    "m.updated({a}, m.place({b}), {b}[0], 'set')",
    "m.updated({a}, m.place({b}), {b}[1], 'add') / 2",
    "m.updated({a}, m.places({b}), m.cos({b}), 'multiply')",
    "{a} * {b}[m.place({a})]",
]
WITH_VARIABLES = [
    "m.sin({a} @ m.MATRIX)",
    "m.tanh(m.MATRIX @ {a} + {b})",
    "m.sin({a} * m.TABLE[m.place({b})])",
    "m.sin({a} + m.embedding(m.place({b})))",
    "m.sin({a} * m.widened(m.NARROW))",
]
SPECIAL = {
    "draws": ["{a} / 2 + m.uniform()", "m.dropout({a}) + {b} / 4"],
    "registered": ["m.registered({a} + {b} / 2)"],
}

# Each is its function's parameters, what that returns, and the call. `y` is the result of its body.
SCAN_CARRY = "({a}, {b}), m.stack([{b}, {a}, {a} * {b}][:{length}]), {reverse}"
FORMS = {
    "vmap": [
        ("{p}", "{y}", "m.mixed(m.vmap({f}, 0)(m.stack([{a}, m.cos({b})])))"),
        ("{p}, {q}", "{y}", "m.mixed(m.vmap({f}, (None, 1))({a}, m.stack([{b}, -{a}], 1)))"),
    ],
    "scan": [
        ("{p}, {q}", "{y} - {q}, {p}", "m.scan({f}, {a}, m.stack([{a}, {b}, -{b}]), {reverse})[0]"),
        (
            "{p}, {q}",
            "{y}, {y} * {q}",
            "m.mixed(m.scan({f}, {a}, m.stack([{b}, {a}]), {reverse})[1])",
        ),
        ("{p}, {q}", "{p}, {y}", "m.mixed(m.scan({f}, {a}, m.stack([{b}, {a}]), {reverse})[1])"),
        # Carries that change places, one that nothing uses, and one that starts as a constant.
        ("{p}, {r}, {q}", "({r}, {y} * {q}), {p}", f"m.scan_pair({{f}}, {SCAN_CARRY})"),
        ("{p}, _, {q}", "({y}, m.sqrt({p} * 0)), {p}", f"m.scan_pair({{f}}, {SCAN_CARRY})"),
        (
            "{p}, root, {q}",
            "({y} * m.cos(m.sqrt(root)), m.cos({y}) + 2), {p}",
            "m.scan_pair({f}, ({a}, m.ZEROS), m.stack([{b}, {a}, -{b}]), {reverse})",
        ),
        (
            "rows, {q}",
            "m.updated(rows, m.place({q}), {y} + rows[m.place(-{q})] / 2, 'set'), {q}",
            "m.mixed(m.scan({f}, m.stack([{a}, {b}, {a}]), m.stack([{b}, {a}]), False)[0])",
        ),
    ],
    "cond": [
        ("{p}", "{y}", "m.cond({b}[0] > m.EDGE, {f}, m.cos, {a})"),
        ("{p}", "{y}", "m.cond({b}[1] > m.EDGE, lambda x: x, {f}, {a})"),
        ("{p}", "{y}", "m.cond({b}[2] > m.EDGE, {f}, lambda x: {f}(-x) / 2, {a})"),
        # Each branch would raise or give NaN where it is not taken.
        (
            "{p}",
            "{y} * m.sqrt({p}[0] - m.EDGE + 1e-3) * m.RAMP[m.place({p}) + 9 * ({p}[0] <= m.EDGE)]",
            "m.cond({a}[0] > m.EDGE, {f}, lambda x: x * m.sqrt(m.EDGE - x[0] + 1e-3), {a})",
        ),
    ],
    "while_loop": [("{p}", "{y}", "m.repeat({f}, m.place({b}), {a})")],
    "grad": [("{p}", "m.sum(m.sin({y}))", "m.tanh(m.grad({f})({a}))")],
    "vjp": [("{p}", "{y}", "m.tanh(m.vjp({f}, {a}, {b}))")],
    "jacrev": [("{p}", "{y}", "m.tanh(m.mixed(m.jacrev({f})({a})))")],
    "jvp": [("{p}", "{y}", "m.tanh(m.jvp({f}, {a}, {b}))")],
    "jacfwd": [("{p}", "{y}", "m.tanh(m.mixed(m.jacfwd({f})({a})))")],
    "checkpoint": [("{p}", "{y}", "m.checkpoint({f})({a})")],
    "function": [("{p}", "{y}", "m.called_twice(m.function({f}), {a}, {b})")],
    # The gradients are the upstream one times these factors, one of which the rule closes over.
    "custom_gradient": [("{p}, {q}", "{y}, m.cos({y}), {b}", "m.custom({f}, {a}, {b})")],
}
REVERSE = {"grad", "vjp", "jacrev"}
KINDS = [*FORMS, "vmap", "scan", "scan", "cond", "cond", "while_loop"]


class Scope(NamedTuple):
    vectors: list[str]
    in_reverse: bool  # so there can be no while_loop
    has_variables: bool = True


class Program:
    """`source` defines `program(x, y)`. `used` names the transforms and the special ops in it."""

    def __init__(self, draw, in_reverse):
        self._draw, self._names, self.used = draw, 0, []
        self._special = [name for name in SPECIAL if draw.chance(0.3)]
        lines, result = self._block(Scope(["x", "y"], in_reverse), draw.integer(2, 4))
        self.source = "\n".join(["def program(x, y):", *_indented([*lines, f"return {result}"])])

    def _name(self, letter):
        self._names += 1
        return f"{letter}{self._names}"

    def _operands(self, scope):
        """The second is often the other parameter, so that most bodies use all of theirs."""
        *_, before, last = scope.vectors
        return {"a": last, "b": self._draw.pick(before, self._draw.pick(*scope.vectors[:-1]))}

    def _op(self, scope):
        draw, choices = self._draw, PLAIN + WITH_VARIABLES * 2 * scope.has_variables
        if self._special and draw.chance(0.4):
            self.used.append(kind := draw.pick(*self._special))
            choices = SPECIAL[kind]
        return [], draw.pick(*choices).format(**self._operands(scope))

    def _block(self, scope, transforms):
        """Statements with so many transforms in all, and the name of their result."""
        draw, lines = self._draw, []
        beside = int(transforms > 1 and draw.chance(0.15))
        for count in (
            [0] * draw.chance() + [transforms - beside] + [1] * beside + [0] * draw.chance(0.3)
        ):
            before, value = self._nested(scope, count) if count else self._op(scope)
            scope = scope._replace(vectors=[*scope.vectors, self._name("v")])
            lines += [*before, f"{scope.vectors[-1]} = {value}"]
        return lines, scope.vectors[-1]

    def _nested(self, scope, transforms):
        draw = self._draw
        kind = draw.pick(*(x for x in KINDS if not (scope.in_reverse and x == "while_loop")))
        parameters, returned, call = draw.pick(*FORMS[kind])
        names = {letter: self._name(letter) for letter in "fpqr"} | self._operands(scope)
        own = [names[letter] for letter in "rqp" if f"{{{letter}}}" in parameters]
        inner = Scope(scope.vectors + own, scope.in_reverse or kind in REVERSE, scope.has_variables)
        if kind == "custom_gradient":  # it may capture nothing that is differentiated
            inner = Scope(own, inner.in_reverse, False)
        first = len(self.used)
        body, names["y"] = self._block(inner, transforms - 1)
        if kind == "vmap" and "draws" in self.used[first:]:  # so its streams are seeded for sure
            body.insert(0, "m.uniform()")
        self.used.append(kind)
        names |= {"reverse": draw.chance(), "length": draw.integer(1, 3)}
        head, tail = f"def {{f}}({parameters}):".format(**names), returned.format(**names)
        # Without this term, a derivative would often be zero or a constant, and hide what follows.
        call += " + m.cos({a} + {b}) / 2" * draw.chance(0.8)
        return [head, *_indented([*body, f"return {tail}"])], call.format(**names)


def _indented(lines):
    return ["    " + line for line in lines]

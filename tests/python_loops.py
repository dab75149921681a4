"""`scan`, `cond` and `while_loop` in plain Python, as a reference."""

import hotgrad as hg


class InPython:
    @staticmethod
    def scan(f, carry, xs, reverse=False):
        ys = []
        for x in xs[::-1] if reverse else xs:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, hg.stack(ys[::-1] if reverse else ys)

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    @staticmethod
    def while_loop(keep_going, body, value):
        while keep_going(value):
            value = body(value)
        return value

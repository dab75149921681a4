"""The optimisers. Their arithmetic, defaults and state names are PyTorch's."""

from __future__ import annotations

from ._optimizer import Group, Optimizer, Params, UpdateRule
from ._schedules import Schedule


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    def _update_rule(self, group: Group) -> UpdateRule:
        momentum = self._number("momentum", group["momentum"])
        dampening = self._number("dampening", group["dampening"])
        if group["nesterov"] and (dampening or not momentum):
            raise ValueError("SGD: nesterov needs momentum, and no dampening")
        moments = ("momentum_buffer" if momentum else None, None, None)
        return UpdateRule(
            "nesterov" if group["nesterov"] else "sgd", moments, (momentum, dampening, 0)
        )


class Adam(Optimizer):
    """Adam. `weight_decay` is added to the gradient; AdamW keeps it apart."""

    _rule = "adam"

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        options = {"betas": tuple(betas), "eps": eps, "amsgrad": amsgrad}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    def _update_rule(self, group: Group) -> UpdateRule:
        if len(group["betas"]) != 2:
            raise ValueError(f"{type(self).__name__}: betas must be a pair, got {group['betas']}")
        beta1, beta2 = (self._number("betas", beta, below=1) for beta in group["betas"])
        moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None)
        return UpdateRule(self._rule, moments, (beta1, beta2, self._number("eps", group["eps"])))


class AdamW(Adam):
    """Adam, with weights that decay by `lr * weight_decay` apart from their gradients."""

    _rule = "adamw"

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


class RMSprop(Optimizer):
    """Divides each gradient by its running root mean square, or if `centered` its deviation."""

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    def _update_rule(self, group: Group) -> UpdateRule:
        momentum, alpha, eps = (
            self._number(key, group[key]) for key in ("momentum", "alpha", "eps")
        )
        buffer = "momentum_buffer" if momentum else None
        moments = (buffer, "square_avg", "grad_avg" if group["centered"] else None)
        return UpdateRule("rmsprop", moments, (momentum, alpha, eps))

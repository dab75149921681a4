from collections.abc import Callable, Sequence
from typing import Any, final

from ..kernels.arrays.array import Array
from .tensor import Tensor, Variable

VARIADIC: int
PASS: Any

@final
class Op:
    name: str
    cpu: Any
    arity: int
    attributes: int
    vjp: tuple[Any, ...] | None
    backward: Callable[..., Any] | None
    jvp: str | None
    decomposition: Callable[..., Any] | None
    differentiable: bool
    on_host: bool
    can_fail: bool
    overwrites: bool
    ignores_device_block: bool
    handles_devices: bool
    keeps_inputs: bool
    recipe: Any
    def __init__(
        self,
        name: str,
        cpu: Callable[..., Any] | None,
        arity: int = 1,
        *,
        attributes: int = 0,
        vjp: Sequence[Callable[..., Any] | None] | None = None,
        backward: Callable[..., Any] | None = None,
        jvp: str | None = None,
        decomposition: Callable[..., Any] | None = None,
        on_host: bool = False,
        can_fail: bool = False,
        overwrites: bool = False,
        ignores_device_block: bool = False,
        handles_devices: bool = False,
        keeps_inputs: bool = True,
        recipe: tuple[Any, ...] | None = None,
    ) -> None: ...
    # An op with several outputs gives a tuple, which unpacks as a tensor would.
    def __call__(self, *arguments: Any) -> Tensor: ...
    def gradients(
        self,
        needs: Sequence[bool],
        g: Any,
        out: Any,
        inputs: tuple[Any, ...],
        attrs: tuple[Any, ...],
    ) -> Sequence[Any]: ...

@final
class Via:
    def __init__(self, op: Op | None, partner: int = -1) -> None: ...

@final
class Partial:
    op: Op
    inputs: tuple[Any, ...]
    attrs: tuple[Any, ...]
    def __init__(self, op: Op, *arguments: Any) -> None: ...
    def alone(self) -> Tensor: ...

class Recorder:
    def record(
        self, op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...], result: Any
    ) -> None: ...
    def tracks(self, tensor: Tensor) -> bool: ...
    def assigning(self, variable: Variable) -> None: ...

class Runner:
    inner: Runner | None
    def __init__(self) -> None: ...
    def run(self, op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Any: ...
    def update(
        self,
        op: Op,
        variables: tuple[Variable, ...],
        inputs: tuple[Any, ...],
        attrs: tuple[Any, ...],
    ) -> None: ...
    def assign(self, variable: Variable, value: Tensor) -> None: ...
    def reading(self, tensor: Tensor, how: str) -> None: ...
    def guard(self, owner: object, name: str) -> None: ...
    def notice(self, event: str | tuple[int, str]) -> None: ...
    def refuse(self, cause: str) -> None: ...
    def origin(self) -> str | None: ...

def item(self: Tensor) -> Any: ...
def find_op(name: str, place: int) -> Op: ...
def use_placement(module: Any) -> None: ...
def array_of(tensor: Tensor) -> Array: ...
def give_up_shared(variables: Sequence[Variable]) -> None: ...
def apply(op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Any: ...
def record(op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...], result: Any) -> None: ...
def update(
    op: Op, variables: tuple[Variable, ...], inputs: tuple[Any, ...], *attrs: Any
) -> None: ...
def assign(variable: Variable, value: Tensor) -> None: ...
def read(tensor: Tensor, how: str) -> Array: ...
def peek(tensor: Tensor) -> Array: ...
def is_differentiated(tensor: Tensor) -> bool: ...

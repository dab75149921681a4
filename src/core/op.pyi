from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, final

from .typing import Attributes, Inputs, TensorSpec

VARIADIC: int
PASS: Any
BY_DECOMPOSITION: Any

class Primitive(NamedTuple):
    name: str
    options: Callable[..., dict[str, Any] | None] = ...

class Activations(NamedTuple):
    takes: tuple[str, ...]
    makes: dict[str, Sequence[int]]
    factors: tuple[str, ...]
    suits: Callable[..., bool] | None

class Dtypes(NamedTuple):
    takes: tuple[frozenset[str], ...]
    makes: frozenset[str]
    mixes: bool = False
    activations: Activations | None = None

WITHOUT_BFLOAT16: Dtypes
ANY_ONE_DTYPE: Dtypes
ANY_DTYPE: Dtypes

def with_activations(
    takes: str = "",
    *,
    factors: str = "",
    suits: Callable[..., bool] | None = None,
    base: Dtypes = ...,
    **makes: Sequence[int],
) -> Dtypes: ...
def find_op(name: str, module: str | None = None) -> OpRecord: ...
def all_ops() -> list[OpRecord]: ...

@final
class in_place:
    def __init__(self, function: Callable[..., object]) -> None: ...

@final
class Rule:
    function: Callable[..., Any]
    def __init__(self, op: OpRecord, function: Callable[..., Any] | in_place) -> None: ...

class OpRecord:
    name: str
    label: str
    cpu: Any
    inputs: tuple[str, ...]
    attributes: tuple[str, ...]
    defaults: dict[str, object]
    arity: int
    vjp: tuple[Rule | None, ...] | None
    backward: Rule | None
    jvp: str | None
    batch: Callable[..., Any] | None
    decomposition: Callable[..., Any] | None
    primitive: Primitive | None
    result_specs: Callable[..., TensorSpec | list[TensorSpec]] | None
    differentiable: bool
    differentiated_by_decomposition: bool
    on_host: bool
    can_fail: bool
    overwrites: bool
    dtypes: Dtypes
    ignores_device_block: bool
    handles_devices: bool
    keeps_inputs: bool
    recipe: tuple[Callable[..., OpRecord], tuple[object, ...]] | None
    def __init__(
        self,
        name: str,
        cpu: Callable[..., Any] | None,
        inputs: str = "x",
        attributes: str = "",
        *,
        label: str | None = None,
        defaults: dict[str, object] | None = None,
        vjp: Sequence[Callable[..., Any] | in_place | None] | None = None,
        backward: Callable[..., Any] | in_place | None = None,
        jvp: Literal["elementwise", "linear", "multilinear"] | Callable[..., Any] | None = None,
        batch: Callable[..., Any] | None = None,
        decomposition: Callable[..., Any] | None = None,
        primitive: str | Primitive | None = None,
        result_specs: Callable[..., TensorSpec | list[TensorSpec]] | None = None,
        on_host: bool = False,
        can_fail: bool = False,
        overwrites: bool = False,
        dtypes: Dtypes = ...,
        ignores_device_block: bool = False,
        handles_devices: bool = False,
        keeps_inputs: bool = True,
        module: str | None = None,
        recipe: tuple[Callable[..., OpRecord], tuple[object, ...]] | None = None,
    ) -> None: ...
    def attribute_values(self, given: Attributes, named: dict[str, object]) -> Attributes: ...
    def named(self, field: Literal["inputs", "attributes"], values: Sequence[object]) -> Any: ...
    @property
    def saved(self) -> tuple[str, ...]: ...
    def gradients(
        self, needs: Sequence[bool], g: Any, out: Any, inputs: Inputs, attrs: Attributes
    ) -> Sequence[Any]: ...

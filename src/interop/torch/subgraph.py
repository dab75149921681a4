"""A subgraph that hotgrad runs: by a plan if its shapes have earned one, and otherwise op by op."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from ...core.dispatch import peek
from ...core.tensor import Tensor
from ...kernels.arrays.array import Array
from ...kernels.arrays.planning import planned_like
from .aten_nodes import DTYPES, Block, example_of, hint, step_of
from .aten_program import Program
from .autograd_step import Planned, Unplanned, has_saved_tensor_hooks, run_step
from .functional_passes import FunctionalPasses
from .shape_plans import ShapePlans
from .shared_memory import sorted_out
from .stretches import in_stretches
from .taped_passes import TapedPasses

_BAD_VALUES = IndexError, ValueError  # such as a bad index, for which PyTorch has its own error
_REFUSALS = NotImplementedError, TypeError, OverflowError
_BYTES_OF_A_REFUSAL = 4096  # for its key


class _Function:
    """The graph as a function of its tensors alone. A call notes what else the graph gave."""

    def __init__(self, program: Program, dtypes: list[str], inputs: Sequence[Any]) -> None:
        self._program, self._dtypes = program, dtypes
        self._numbers = [(at, x) for at, x in enumerate(inputs) if not isinstance(x, torch.Tensor)]
        self.numbers: list[tuple[int, Any]] = []  # the outputs that are not tensors, with places
        self.updated: list[int] = []  # the tensors whose new values follow the outputs
        self.elements = 0

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs: list[Any] = list(tensors)
        for place, number in self._numbers:
            inputs.insert(place, number)
        outputs, inputs, self.elements = self._program.run(inputs, True)
        after = [x for x in inputs if isinstance(x, Tensor)]
        self.numbers = [(at, x) for at, x in enumerate(outputs) if not isinstance(x, Tensor)]
        self.updated[:] = [at for at, x in enumerate(after) if x is not tensors[at]]
        made = zip([x for x in outputs if isinstance(x, Tensor)], self._dtypes, strict=True)
        return [x.astype(dtype) for x, dtype in made] + [after[at] for at in self.updated]


class _Traced(NamedTuple):
    function: _Function
    way: Planned | None  # None if an op that took the first sizes refuses these

    @property
    def nbytes(self) -> int:
        return self.way.nbytes if self.way else _BYTES_OF_A_REFUSAL


def _warn(error: Exception) -> None:
    warnings.warn(f"hotgrad left a call to PyTorch: {error!r}", RuntimeWarning, 3)


class Subgraph(torch.nn.Module):
    """Stands in for a graph whose every op hotgrad can run."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self._graph, self._program = graph, Program(graph, step_of)
        self._for_inference = in_stretches(graph) or self._program
        self._plans = ShapePlans[_Traced](len(self._program))
        nodes: Any = graph.output_node().args[0]
        examples = [x for x in map(example_of, nodes) if isinstance(x, torch.Tensor)]
        self._orders = [tuple(map(hint, x.stride())) for x in examples]
        self._dtypes = [DTYPES[x.dtype] for x in examples]
        self._was_refused = False

    def forward(self, *inputs: Any) -> Any:
        tensors, ours, wanted, key = sorted_out(inputs, torch.is_grad_enabled())
        way: Planned | Unplanned | None
        if self._needs_a_plan(key, wanted):
            function, way = self._plans.get(key, lambda: self._trace(inputs, ours, wanted))
        else:
            program = self._program if wanted else self._for_inference
            function = _Function(program, self._dtypes, inputs)
            passes = TapedPasses(function, wanted, len(self._orders))
            examples = [planned_like(peek(x)) for x in ours] if wanted else []
            plan = partial(self._plan_afterwards, key, function, examples, wanted)
            way = Unplanned(passes, self._orders, function.updated, plan)
        if way is None:
            return self._in_pytorch(inputs)
        try:
            outputs = list(run_step(way, tensors, ours, wanted))
        except _BAD_VALUES:
            pass
        except _REFUSALS as error:
            if isinstance(way, Planned):
                raise
            self._was_refused = True
            _warn(error)
        else:
            if isinstance(way, Unplanned):
                self._plans.ran_without_a_plan(key, len(program), function.elements)
            for place, number in function.numbers:
                outputs.insert(place, number)
            return outputs
        return self._in_pytorch(inputs)

    def _needs_a_plan(self, key: Hashable, wanted: list[int]) -> bool:
        """Saved-tensor hooks may repeat a call, and expect it to save the same tensors.

        And only tracing tells in time whether a gradient will be refused.
        """
        if self._plans.is_worth_a_plan(key):
            return True
        return bool(wanted) and (self._was_refused or has_saved_tensor_hooks())

    def _in_pytorch(self, inputs: Sequence[Any]) -> Any:
        interpreter = fx.Interpreter(self, graph=self._graph)
        interpreter.extra_traceback = False
        return interpreter.run(*inputs)

    def _planned(self, function: _Function, examples: list[Array], wanted: list[int]) -> _Traced:
        has_blocks = any(isinstance(node.target, Block) for node in self._graph.nodes)
        passes = FunctionalPasses(function, examples, wanted, len(self._orders), has_blocks)
        return _Traced(function, Planned(passes, self._orders, function.updated))

    def _trace(self, inputs: Sequence[Any], ours: list[Tensor], wanted: list[int]) -> _Traced:
        function = _Function(self._program, self._dtypes, inputs)
        try:
            return self._planned(function, list(map(peek, ours)), wanted)
        except (*_REFUSALS, *_BAD_VALUES) as error:
            self._was_refused = True
            _warn(error)
            return _Traced(function, None)

    def _plan_afterwards(
        self, key: Hashable, function: _Function, examples: list[Array], wanted: list[int]
    ) -> Planned:
        make = partial(self._planned, function, examples, wanted)
        way = self._plans.get(key, make).way or make().way  # which raises the refusal
        assert way is not None
        return way

"""Random programs give PyTorch's derivatives in float64."""

import numpy as np
import pytest
from random_programs import generate

import hotgrad as hg

torch = pytest.importorskip("torch")


def assert_same(ours, theirs, program):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(
            mine.numpy(), other.numpy(force=True), 1e-9, 1e-9, err_msg=str(program), strict=True
        )


def torch_gradients(result, inputs):
    return torch.autograd.grad(result, inputs, create_graph=True, materialize_grads=True)


@pytest.mark.parametrize("seed", range(100))
def test_derivatives_match_pytorch(seed):
    program = generate(seed)
    rng = np.random.default_rng(seed)
    directions = [rng.standard_normal(array.shape) for array in program.inputs]

    leaves = [torch.tensor(array, requires_grad=True) for array in program.inputs]
    result = program.run(torch, *leaves)
    gradients = torch_gradients(result, leaves)
    slope = sum((g * torch.tensor(d)).sum() for g, d in zip(gradients, directions, strict=True))
    expected_tangents = [slope, *torch_gradients(slope, leaves)]

    inputs = [hg.tensor(array) for array in program.inputs]
    values, tangents = hg.jvp(program.value_and_gradients, inputs, directions)
    assert_same(program.value_and_gradients(*inputs), [result, *gradients], program)
    assert_same(values, [result, *gradients], program)
    assert_same(tangents, expected_tangents, program)

    def our_slope(inputs):
        gradients = program.value_and_gradients(*inputs)[1:]
        return sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))

    assert_same(hg.grad(our_slope)(inputs), expected_tangents[1:], program)


@pytest.mark.parametrize("seed", range(105))
def test_a_replay_gives_the_plain_results(seed):
    program = generate(seed, 30 if seed < 100 else 600)
    traced = hg.function(program.value_and_gradients)
    traced(*(np.asarray(array * 0.5) for array in program.inputs))
    inputs = [hg.tensor(array) for array in program.inputs]
    for ours, plain in zip(traced(*inputs), program.value_and_gradients(*inputs), strict=True):
        np.testing.assert_allclose(ours.numpy(), plain.numpy(), 1e-12, 1e-12, strict=True)
    assert traced.cache_info().hits == 1

"""The mistakes of someone who comes from PyTorch get a message that says what to do."""

import operator
import re

import pytest

import hotgrad as hg
from hotgrad._other_names import INSTEAD


def test_a_loss_that_is_scaled_after_the_tape_closed():
    layer = hg.nn.Linear(2, 1)
    with hg.GradientTape() as tape:
        loss = layer(hg.ones(2)).sum()
    with pytest.raises(ValueError, match="after its `with` block closed"):
        hg.optim.SGD(layer.parameters()).step(tape.gradient(loss / 4, layer.parameters()))


@pytest.mark.parametrize("bias", [False, True])
def test_a_step_that_is_given_the_gradients_with_their_norm(bias):
    params = hg.nn.Linear(2, 1, bias).parameters()
    with pytest.raises(ValueError, match=r"clip_by_global_norm.*Unpack"):
        hg.optim.SGD(params).step(hg.optim.clip_by_global_norm([+x for x in params], 1.0))


def test_transposing_two_of_three_axes():
    with pytest.raises(ValueError, match=r"swapaxes\(-2, -1\), or \.mT"):
        hg.ones((2, 3, 4)).transpose(-2, -1)


def test_slicing_at_a_traced_position():
    with pytest.warns(RuntimeWarning, match="hotgrad.dynamic_slice"):
        assert hg.function(lambda x, at: x[at : at + 2])(hg.arange(5), hg.tensor(1)).tolist() == [
            1,
            2,
        ]


def test_a_module_is_frozen_by_a_method():
    model = hg.nn.Sequential(hg.nn.Linear(2, 2), hg.nn.BatchNorm1d(2))
    assert not hasattr(model, "trainable")
    with pytest.warns(UserWarning, match=r"freeze\(\)"):
        model.trainable = False
    assert model.trainable is False and all(x.trainable for x in model.parameters())
    assert not any(x.trainable for x in model.freeze().parameters())
    assert all(x.trainable for x in model.unfreeze().parameters())
    assert not any(x.trainable for x in model.buffers())


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda x: hg.cat([x, x]), AttributeError, "no attribute 'cat'. Use hg.concat"),
        (lambda x: hg.zeros(2, 3), TypeError, "zeros: .*sizes as one tuple"),
        (lambda x: hg.pad(x, (1, 1, 0, 0)), ValueError, "pad: .*pair .* for each axis"),
        (lambda x: x.to(x), TypeError, r"other\.device, other\.dtype"),
        (lambda x: hg.tensor(x.numpy().astype(object)), TypeError, "the DataFrame itself"),
    ],
)
def test_calls_that_are_written_as_in_pytorch(call, error, says):
    with pytest.raises(error, match=says):
        call(hg.ones((2, 3)))


def test_the_advice_for_a_missing_name_is_true():
    assert not [name for name in INSTEAD if hasattr(hg, name)]
    for path in re.findall(r"hg\.([\w.]+)", " ".join(INSTEAD.values())):
        assert operator.attrgetter(path)(hg) is not None

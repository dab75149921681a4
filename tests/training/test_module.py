"""How modules find, save, load and cast their Variables, and what layers refuse."""

import copy
import pickle

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import nn


class Model(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(5, 3)
        self.blocks = [nn.Linear(3, 3), {"norm": nn.BatchNorm1d(3), "drop": (nn.Dropout(),)}]
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.head.owner = self
        self.scale = hg.Variable(2.0)


def values(module):
    return {name: value.numpy().tolist() for name, value in module.state_dict().items()}


def test_parameters_are_found_in_containers_once_and_without_buffers():
    model = Model()
    model.scale.trainable = False
    assert [name for name, _ in model.named_parameters()] == [
        "scale",
        "embed.weight",
        "blocks.0.weight",
        "blocks.0.bias",
        "blocks.1.norm.weight",
        "blocks.1.norm.bias",
    ]
    assert model.parameters()[1] is model.head.weight
    assert {"head.weight", "blocks.1.norm.running_var"} < set(model.state_dict())


def test_a_state_dict_is_a_snapshot():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    state, before = model.state_dict(), values(model)
    opt = hg.optim.SGD(model.parameters(), lr=1.0)
    model(np.eye(2))
    opt.step([hg.ones_like(parameter) for parameter in opt.params])
    assert all(before[name] != after for name, after in values(model).items())
    model.load_state_dict(state)
    opt.step([hg.ones_like(parameter) for parameter in opt.params])
    assert {name: value.numpy().tolist() for name, value in state.items()} == before


def test_loading_keeps_the_variables_and_copies_arrays():
    layer = nn.Linear(2, 1, bias=False)
    weight, array = layer.weight, np.ones((1, 2), np.float32)
    layer.load_state_dict({"weight": array})
    array[:] = 7
    assert layer.weight is weight
    assert weight.numpy().tolist() == [[1, 1]]


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_one_tied_name_is_enough(dropped):
    source, model = Model(), Model()
    state = source.state_dict()
    del state[dropped]
    assert model.load_state_dict(state) == ([], [])
    assert values(model) == values(source)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"blocks.0.bias": ...}, ValueError, "missing keys 'blocks.0.bias'"),
        ({"extra": np.zeros(1)}, ValueError, "unexpected keys 'extra'"),
        ({"head.weight": np.zeros((3, 5))}, ValueError, r"'head.weight' .* \(3, 5\), .* \(5, 3\)"),
        ({"blocks.0.bias": np.zeros(1)}, ValueError, r"'blocks.0.bias' has shape \(1,\)"),
        (
            {"head.weight": np.zeros((5, 3))},
            ValueError,
            "'embed.weight' and 'head.weight' are tied",
        ),
        ({"head.weight": "text"}, TypeError, "'head.weight' is not a tensor"),
        ({"head.weight": None}, TypeError, "'head.weight' is not a tensor"),
        ({"blocks.1.norm.num_batches_tracked": -1}, ValueError, "num_batches_tracked"),
    ],
)
def test_a_refused_state_changes_nothing(change, error, message):
    model = Model()
    before = values(model)
    state = {
        key: value for key, value in (Model().state_dict() | change).items() if value is not ...
    }
    with pytest.raises(error, match=message):
        model.load_state_dict(state)
    assert values(model) == before


def test_lenient_loading_reports_what_it_passed_over():
    layer = nn.Linear(1, 2)
    result = layer.load_state_dict({"bias": [1, 2], "extra": 0}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight"], ["extra"])
    assert layer.bias.numpy().tolist() == [1, 2]


def test_modes_reach_every_module():
    model = Model()
    dropout = model.blocks[1]["drop"][0]
    assert model.eval() is model
    assert np.all(dropout(np.ones(100)).numpy() == 1)
    model.train()
    assert set(dropout(np.ones(100)).numpy()) == {0, 2}


@pytest.mark.parametrize("layer", [nn.GRU, nn.MultiheadAttention])
def test_inner_dropout_works_only_while_training(layer):
    layer = layer(4, 4, 2, dropout=0.5) if layer is nn.GRU else layer(4, 2, dropout=0.5)
    x = hg.random.normal((2, 5, 4))
    assert not np.array_equal(layer(x)[0].numpy(), layer(x)[0].numpy())
    assert np.array_equal(layer.eval()(x)[0].numpy(), layer(x)[0].numpy())


def test_to_casts_floats_in_place():
    model = Model()
    weight, before = model.embed.weight, values(model)
    assert model.to("float64").to("cpu") is model
    assert model.head.weight is weight
    assert {str(value.dtype) for value in model.state_dict().values()} == {"float64", "int64"}
    assert values(model) == before
    with pytest.raises(TypeError, match="int32"):
        model.to(np.int32)


def test_layers_cast_inputs_to_their_weights():
    assert nn.Linear(2, 3)(np.ones((1, 2))).dtype == np.float32
    assert nn.LayerNorm(2)(hg.tensor(np.ones((1, 2)))).dtype == np.float32
    layer = nn.Linear(1, 1, bias=False).to(np.float64)
    layer.weight.assign([[1]])
    assert layer([0.1]).item() == 0.1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent_and_keeps_its_ties(clone):
    model = Model()
    before, twin = values(model), clone(model)
    assert values(twin) == before
    assert twin.head.weight is twin.embed.weight
    twin.scale.assign_add(1)
    assert values(model) == before


def test_sequential_names_indexes_and_prints_its_layers():
    model = nn.Sequential(nn.Linear(2, 3), hg.relu).append(nn.Linear(3, 1, bias=False))
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight"]
    assert list(model[1:].state_dict()) == ["2.weight"]
    assert model[-1](model[:2](np.ones(2))).item() == model(np.ones(2)).item()
    assert "  2: Linear(in_features=3, out_features=1)" in repr(model).splitlines()
    assert list(nn.Sequential({"head": model[2]}).state_dict()) == ["head.weight"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(0, 3), ValueError, "Linear: in_features must be at least 1, not 0"),
        (lambda: nn.Linear(2, 3.0), TypeError, "out_features must be an integer, not 3.0"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), ValueError, "4 groups do not divide"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size needs 2 values"),
        (lambda: nn.Conv1d(1, 1, 3, 2, "same"), ValueError, r"'same' with stride \(2,\)"),
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: p must be from 0 to 1, not 1.5"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), ValueError, "padding_idx 3"),
        (lambda: nn.GELU("fast"), ValueError, "'fast'"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "layer 0 must be a module"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "layer 0 must be a module"),
        (lambda: nn.Flatten()(np.ones(3)), ValueError, r"shape \(3,\)"),
        (lambda: nn.LayerNorm(3, elementwise_affine=False)(np.ones(4)), ValueError, r"in \(3,\)"),
        (lambda: nn.BatchNorm2d(3)(np.ones((2, 3, 4))), ValueError, r"got shape \(2, 3, 4\)"),
        (lambda: nn.LSTM(2, 3, batch_first=False), ValueError, "batch_first"),
        (lambda: nn.LSTM(2, 3)(np.ones((1, 0, 2))), ValueError, "at least one step"),
        (lambda: nn.LSTM(2, 3)(np.ones((1, 2)), np.ones((1, 3))), TypeError, "pair"),
        (lambda: nn.GRU(2, 3)(np.ones((4, 5, 2)), np.ones((4, 3))), ValueError, r"\(1, 4, 3\)"),
        (lambda: nn.MultiheadAttention(6, 4), ValueError, "4 heads do not divide 6"),
        (lambda: nn.MultiheadAttention(6, 2)(np.ones((2, 5))), ValueError, r"\(2, 5\)"),
        (lambda: attend(attn_mask=np.ones((3, 3), int)), TypeError, "attn_mask must be boolean"),
        (lambda: attend(key_padding_mask=np.ones((3, 2), bool)), ValueError, r"expected \(2, 3\)"),
        (lambda: nn.Module()(1), NotImplementedError, "forward"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def attend(**masks):
    return nn.MultiheadAttention(4, 2)(np.ones((2, 3, 4)), **masks)


def test_a_subclass_may_use_any_ordinary_private_name():
    model = nn.Linear(2, 1)
    for name in ("_variables", "_walk", "_own", "_summary", "_attributes", "_layers"):
        setattr(model, name, None)
    assert list(model.state_dict()) == ["weight", "bias"]
    assert repr(model) == "Linear(in_features=2, out_features=1)"


def test_a_buffer_that_was_replaced_is_not_dropped_unseen():
    norm = nn.BatchNorm1d(2)
    norm.running_mean = norm.running_mean + 1
    with pytest.raises(TypeError, match="buffer 'running_mean' was replaced"):
        norm.state_dict()


class Scaled(nn.Module):
    def __init__(self):
        self.layer, self.scales = nn.Linear(2, 2), [hg.Variable(1.0), hg.Variable(2.0)]
        self.mask = hg.ones(2)


@pytest.mark.parametrize("listing", ["parameters", "named_parameters", "state_dict"])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("model.layer.weight *= 0.1", "layer.weight"),
        ("model.layer.bias = model.layer.bias - 1", "layer.bias"),
        ("model.layer.bias = np.zeros(2)", "layer.bias"),
        ("model.scales[1] += 1", "scales.1"),
        ("model.late = hg.Variable(1.0); model.parameters(); model.late /= 2", "late"),
    ],
)
def test_a_variable_that_was_replaced_by_a_tensor_is_warned_of(change, name, listing):
    model = Scaled()
    weight, before = model.layer.weight, model.layer.weight.tolist()
    exec(change)
    for each in (model, copy.deepcopy(model)):
        with pytest.warns(UserWarning, match=rf"'{name}' was a Variable.*assign") as caught:
            getattr(each, listing)()
        assert [warning.filename for warning in caught] == [__file__]
    assert weight.tolist() == before


@pytest.mark.filterwarnings("error")
def test_constants_and_deliberate_changes_are_not_warned_of():
    model = Scaled()
    model.mask *= 2
    model.layer.bias, model.layer.weight = None, hg.Variable(model.layer.weight * 0.1)
    del model.scales[1]
    assert list(model.state_dict()) == ["scales.0", "layer.weight"]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(None, 1), (7.0, 7), (hg.tensor(7.5), 7), (np.array([7]), 7), (hg.tensor([7.0]), 7)],
)
def test_a_batch_norm_s_count_may_be_missing_or_in_another_form(stored, expected):
    model = nn.Sequential(nn.BatchNorm1d(2))
    model(hg.ones((3, 2)))
    state = model.state_dict() | {"0.num_batches_tracked": stored, "0.bias": [3, 4]}
    if stored is None:
        del state["0.num_batches_tracked"]
    assert model.load_state_dict(state) == ([], [])
    count = model[0].num_batches_tracked
    assert (count.tolist(), count.dtype, model[0].bias.tolist()) == (expected, np.int64, [3, 4])


@pytest.mark.parametrize("stored", [np.nan, -1.0, [1, 2]])
def test_a_batch_norm_s_count_must_be_one(stored):
    norm = nn.BatchNorm2d(1)
    with pytest.raises(ValueError, match="num_batches_tracked"):
        norm.load_state_dict(norm.state_dict() | {"num_batches_tracked": stored, "bias": [3]})
    assert norm.bias.tolist() == [0]

"""bfloat16 as a dtype. The op table checks each op's values in it."""

import copy
import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import hotgrad as hg

BF16 = np.dtype(ml_dtypes.bfloat16)
EVERY_VALUE = np.arange(2**16, dtype=np.uint16).view(BF16)


def drawn(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(BF16)


def assert_same(tensor, expected):
    values = np.asarray(tensor)
    assert values.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(values.astype(float), expected.astype(float))


def test_ml_dtypes_is_imported_on_first_use():
    code = """if True:
        import sys
        from hotgrad import *
        import hotgrad as hg
        (hg.ones(2) * 0.1).astype("float64")
        assert "ml_dtypes" not in sys.modules
        sys.modules["ml_dtypes"] = None
        try:
            hg.bfloat16
        except ImportError as error:
            print(error)
        del sys.modules["ml_dtypes"]
        print(hg.nn.Linear(2, 2).to("bfloat16").weight.dtype)
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "bfloat16 needs ml_dtypes: pip install 'hotgrad[bfloat16]'\nbfloat16\n"


def test_rounding_is_to_the_nearest_even():
    upper = EVERY_VALUE.view(np.uint16).astype(np.uint32)[:, None] << 16
    values = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(BF16)
    assert_same(hg.tensor(values).astype(hg.bfloat16), expected)
    assert_same(hg.tensor(values).T.astype("bfloat16"), expected.T)
    assert_same(hg.tensor(EVERY_VALUE).astype("float32"), EVERY_VALUE.astype(np.float32))


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "int64", "float64"])
def test_casts_to_and_from_the_other_dtypes(name):
    values = np.abs(drawn(7, 300).astype(float) * 50).astype(BF16)
    assert_same(hg.tensor(values).astype(name), values.astype(name))
    assert_same(hg.tensor(values.astype(name)).astype(BF16), values.astype(name).astype(BF16))


def test_promotion():
    x = hg.tensor([1.0, 3.0], "bfloat16")
    assert (x + hg.ones(2)).dtype == "float32"
    assert (x + hg.ones(2, "float64")).dtype == "float64"
    assert (x + hg.arange(2)).dtype == (x * 0.1).dtype == (x + [1, 2]).dtype == hg.bfloat16  # noqa: RUF005
    assert (x * BF16.type(2)).dtype == hg.bfloat16
    # The number is not rounded first, which would make it 256.
    assert (hg.tensor(-256, BF16) + 257).item() == (257 - hg.tensor(256, BF16)).item() == 1
    assert hg.tensor(0.1, BF16) == 0.1


def test_long_sums_are_taken_in_float32():
    assert hg.ones(4096, BF16).sum().item() == 4096
    assert (hg.ones((1, 4096), BF16) @ hg.ones((4096, 1), BF16)).item() == 4096
    weight = hg.Variable(hg.zeros((2, 3), BF16))
    with hg.GradientTape() as tape:
        total = hg.embedding(hg.zeros(1024, "int64"), weight).sum()
    assert tape.gradient(total, weight).tolist() == [[1024] * 3, [0] * 3]


def test_printing_pickling_and_sharing():
    values = np.array([[1.5, -2.0]], BF16)
    x = hg.asarray(values)
    assert np.shares_memory(x.numpy(), values)
    assert repr(x) == "Tensor([[1.5, -2]], dtype=bfloat16)"
    assert (x.tolist(), float(x[0, 0]), f"{x[0, 1]:.1f}") == ([[1.5, -2.0]], 1.5, "-2.0")
    for given in (x, hg.Variable(x)):
        assert_same(pickle.loads(pickle.dumps(given)), values)
        assert_same(copy.deepcopy(given), values)
    with pytest.raises(BufferError):
        memoryview(x)


def test_variables_and_random_numbers():
    v = hg.Variable([1.0, 2.0], dtype=hg.bfloat16)
    assert_same(v.assign([3.0, 0.1]).assign_add(1), np.array([4.0, 1.1], BF16))
    with pytest.raises(TypeError, match="cannot put bfloat16"):
        hg.Variable([1, 2]).assign(v)
    for draw in (hg.random.normal, hg.random.uniform):
        hg.random.seed(0)
        narrow = draw(5000, dtype=BF16)
        hg.random.seed(0)
        assert narrow.dtype == BF16
        np.testing.assert_allclose(narrow.astype(float), draw(5000), rtol=2**-8)
    assert narrow.max() < 1


def test_the_kernels_on_numpy_arrays():
    x, bias = drawn(5, 40), drawn(40)
    wide = x.astype(np.float32)
    assert_same(hg.kernels.bias_add(x, bias), x + bias)
    assert_same(hg.kernels.broadcast_mul(x, bias, out=np.empty_like(x)), x * bias)
    assert_same(hg.kernels.bias_add_grad(x), wide.sum(0).astype(BF16))
    labels = np.arange(5)
    for ours, exact in zip(
        *(hg.kernels.softmax_cross_entropy(each, labels) for each in (x, wide)), strict=True
    ):
        assert_same(ours, exact.astype(BF16))


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
def test_small_updates_add_up(wrap):
    weight, wide = hg.Variable(hg.ones(3, BF16)), hg.Variable(hg.ones(3))
    optimizer = hg.optim.Adam([weight, wide], lr=1e-3)
    step = wrap(lambda: optimizer.step([hg.ones(3, BF16), hg.ones(3)]))
    for _ in range(100):
        step()
    assert wide[0].item() == pytest.approx(0.9, abs=1e-4)
    assert_same(weight, wide.numpy().astype(BF16))
    assert {x.dtype.name for k, x in optimizer.state_dict()["state"][0].items() if k != "step"} == {
        "float32"
    }
    weight.assign([0, weight[1].item(), 4])  # the optimiser must not undo this
    step()
    assert_same(weight, np.array([-1e-3, 0.899, 3.999], BF16))


def test_sparse_steps_and_clipping():
    weights = [hg.Variable(drawn(6, 4)), hg.Variable(drawn(6, 4), dtype="float32")]
    for weight in weights:
        with hg.GradientTape() as tape:
            total = hg.embedding([1, 4, 1, 1, 1], weight, sparse=True).sum()
        grads, _ = hg.optim.clip_by_global_norm(tape.gradient(total, [weight]), 100)
        hg.optim.SGD([weight], lr=0.1, momentum=0.9).step(grads)
    assert_same(weights[0], weights[1].numpy().astype(BF16))


def test_training_resumes_from_a_checkpoint(tmp_path):
    def start():
        hg.random.seed(0)
        model = hg.nn.Sequential(hg.nn.Linear(4, 8), hg.nn.BatchNorm1d(8), hg.nn.LayerNorm(8))
        return model.to(hg.bfloat16), hg.optim.AdamW(model.parameters())

    def train(model, optimizer):
        for _ in range(3):
            with hg.GradientTape() as tape:
                loss = hg.softmax_cross_entropy(model(hg.tensor(drawn(8, 4))), np.arange(8))
            assert loss.dtype == BF16
            optimizer.step(tape.gradient(loss, optimizer.params))
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    first, second, path = start(), start(), tmp_path / "run.safetensors"
    hg.save(path, train(*first))
    assert hg.load(path)["model"]["0.weight"].dtype == "float32"
    state = hg.load(path, widen=False)
    assert_same(state["model"]["0.weight"], first[0][0].weight.numpy())
    for part, saved in zip(second, state.values(), strict=True):
        part.load_state_dict(saved)
    ours, theirs = (train(*each)["optimizer"]["state"][0]["master"] for each in (first, second))
    assert_same(ours, theirs.numpy())


def test_a_model_in_shards(tmp_path):
    hg.save(tmp_path / "1.safetensors", {"a": drawn(2, 3)})
    hg.save(tmp_path / "2.safetensors", {"b": drawn(4)})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"b": "2.safetensors", "a": "1.safetensors"}}))
    state = hg.load(index, widen=False)
    assert_same(state["a"], drawn(2, 3))
    assert_same(state["b"], drawn(4))
    for places, says in [({"c": "1.safetensors"}, "lacks 'c'"), ({"a": "../x"}, "beside it")]:
        index.write_text(json.dumps({"weight_map": places}))
        with pytest.raises(ValueError, match=says):
            hg.load(index)
    index.write_text("[]")
    with pytest.raises(ValueError, match="not an index"):
        hg.load(index)


@pytest.mark.parametrize(("kind", "name"), [("F8_E4M3", "e4m3fn"), ("F8_E5M2", "e5m2")])
def test_float8_widens(kind, name, tmp_path):
    header = json.dumps({"x": {"dtype": kind, "shape": [256], "data_offsets": [0, 256]}}).encode()
    path = tmp_path / "narrow.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(256)))
    expected = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{name}"))
    assert_same(hg.load(path)["x"], expected.astype(np.float32))


def test_exchange_with_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.randn(3, 5).bfloat16()
    ours = hg.from_dlpack(theirs.T, copy=False)
    assert_same(ours, theirs.T.float().numpy().astype(BF16))
    for back in (torch.from_dlpack(ours), torch.from_dlpack(ours.__dlpack__())):
        assert (back.dtype, back.data_ptr()) == (torch.bfloat16, theirs.data_ptr())
        assert torch.equal(back, theirs.T)
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    model = hg.nn.Sequential(hg.nn.Linear(2, 3), hg.nn.BatchNorm1d(3))
    model.load_state_dict(state.state_dict())
    assert_same(model[0].weight, state[0].weight.detach().float().numpy())

"""Training on the GPU: the CPU's results, with no waiting."""

import numpy as np
import pytest
import small_models
from gpu_arrays import SIMULATED, sized

import hotgrad as hg

MODES = {"plain": (False, False), "traced": (True, False), "graphs": (True, True)}


@pytest.fixture(params=MODES)
def traced(request, configure):
    traced, graphs = MODES[request.param]
    configure(graphs=graphs)
    return traced


def test_a_few_steps_of_an_mlp(traced):
    small_models.check_training("mlp", "cuda", steps=4, traced=traced)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "transformer", "sparse"])
def test_other_models(name, traced):
    small_models.check_training(
        name, "cuda", traced=traced, steps=3 if traced else sized([1], [3])[-1]
    )


def _linear_step(device, traced):
    hg.random.seed(0)
    model = hg.nn.Linear(5, 3).to(device)
    opt = hg.optim.Adam(model.parameters(), lambda step: 0.1 / (1 + step))
    return model, small_models.training_step(model, opt, traced)


def test_a_step_copies_nothing_to_the_host_and_allocates_nothing_new(traced, driver_calls):
    (_, step), (batch,) = _linear_step("cuda", traced), small_models.batches("mlp", 1)
    for _ in range(5):
        driver_calls.clear()
        loss = step(*batch)
    names = {call[0] for call in driver_calls}
    assert not [
        name for name in names if "DtoH" in name or "Synchronize" in name or "Alloc" in name
    ]
    assert ("cuGraphLaunch" in names) == hg.devices.configure_cuda()["graphs"]
    loss.item()
    assert "cuMemcpyDtoH_v2" in {call[0] for call in driver_calls}


def test_a_plateau_lowers_the_rate_of_a_replayed_step(traced, driver_calls):
    w, loss = hg.Variable(hg.zeros((1, 2), device="cuda")), hg.nn.CrossEntropyLoss().to("cuda")
    opt = hg.optim.SGD([w], 1.0)
    plateau = hg.optim.ReduceLROnPlateau(opt, factor=0.5, patience=0)

    def step(labels):
        opt.step([-hg.ones_like(w)])
        return loss(w, labels)  # which stays at log(2)

    step, misses = hg.function(step) if traced else step, []
    for _ in range(7):
        driver_calls.clear()
        plateau.step(step(np.array([1])))
        misses.append(step.cache_info().misses if traced else 0)
    assert w.tolist() == [[3 - 2**-5] * 2]
    assert misses[1] == misses[-1]  # the first step moves the optimiser's count to the GPU
    names = {call[0] for call in driver_calls}
    assert ("cuGraphLaunch" in names) == hg.devices.configure_cuda()["graphs"]


def test_the_loss_modules_on_images(traced):
    rng, results = np.random.default_rng(0), []
    x, chances = rng.random((2, 2, 3, 6, 3), np.float32)
    labels, weight = rng.choice([-100, 0, 1, 2], (2, 6, 3)), np.float32([1, 2, 3])
    for device in "cpu", "cuda":
        classes = hg.nn.CrossEntropyLoss(weight, label_smoothing=0.1).to(device)
        others = [hg.nn.CrossEntropyLoss(), hg.nn.MSELoss(), hg.nn.SmoothL1Loss(beta=0.3)]
        others.append(hg.nn.BCEWithLogitsLoss(weight, pos_weight=weight).to(device))

        def total(x, chances, labels, classes=classes, others=others):
            return classes(x, labels) + sum(each(x, chances) for each in others)

        both = hg.function(hg.value_and_grad(total)) if traced else hg.value_and_grad(total)
        given = [hg.tensor(each, device=device) for each in (x, chances, labels)]
        results.append([both(*given) for _ in range(2)][-1])
    for expected, ours in zip(*results, strict=True):
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-5, atol=1e-7)


def test_no_step_takes_effect_between_a_bad_label_and_the_read_that_raises_it(traced):
    first, (x, labels) = small_models.batches("mlp", 2)
    results = []
    for device in ("cpu", "cuda"):
        model, step = _linear_step(device, traced)
        step(*first)
        with pytest.raises(ValueError, match="label 7"):
            step(x, labels * 0 + 7)
            step(x, labels).item()
        step(x, labels)
        results.append(small_models.weights(model))
    small_models.assert_same(*results)


def test_a_replay_changes_nothing_that_was_handed_out(traced):
    total = hg.Variable(hg.zeros(2, device="cuda"))

    def add(x):
        before = hg.stop_gradient(total)
        total.assign_add(x)
        return before, hg.dropout(total, 0.0) * 2

    add = hg.function(add) if traced else add
    seen = [(*add(np.float32([n, 1])), hg.stop_gradient(total)) for n in (1, 2, 3, 4)]
    assert [[x.tolist()[0] for x in each] for each in seen] == [
        [0, 2, 1],
        [1, 6, 3],
        [3, 12, 6],
        [6, 20, 10],
    ]


def test_replays_draw_new_random_numbers(traced):
    masks = []
    for device in ("cpu", "cuda"):
        hg.random.seed(1)
        drop = hg.function(hg.dropout) if traced else hg.dropout
        masks.append([drop(hg.ones(16, device=device), 0.5).tolist() for _ in range(4)])
    assert masks[0] == masks[1]


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(tmp_path):
    pytest.importorskip("safetensors")
    model, other = small_models.made("mlp").to("cuda"), small_models.made("mlp", 1).to("cuda")
    hg.save(tmp_path / "model", model.state_dict())
    other.load_state_dict(hg.load(tmp_path / "model"))
    assert all(param.device == "cuda" for param in other.parameters())
    small_models.assert_same(small_models.weights(other), small_models.weights(model))


def test_running_out_of_memory_empties_the_pool_first(monkeypatch):
    from hotgrad.kernels.cuda.runtime import driver

    device, call, refusals = hg.zeros(1, device="cuda").device, driver.Driver.call, []

    def refusing(self, name, *arguments):
        if name == "cuMemAlloc_v2" and refusals:
            raise driver.DriverError(refusals.pop(), driver.OUT_OF_MEMORY)
        call(self, name, *arguments)

    hg.tensor(np.zeros(1 << 20), device=device)
    assert device.memory_stats()["cached"] >= 8 << 20
    monkeypatch.setattr(driver.Driver, "call", refusing)
    refusals.append("once")
    assert hg.tensor(np.ones(3 << 20), device=device).shape == (3 << 20,)
    assert not refusals
    with pytest.raises(MemoryError, match="on the GPU"):
        hg.ones(1 << 40, device=device) + 1
    assert device.memory_stats()["cached"] < 8 << 20
    assert hg.ones(2, device=device).tolist() == [1, 1]


def test_gpus_by_number():
    assert str(hg.zeros(1, device="cuda").device) == "cuda:0"
    with pytest.raises(RuntimeError, match="needs GPU 99, and the driver sees"):
        hg.zeros(1, device="cuda:99")
    if SIMULATED:
        with pytest.raises(ValueError, match="on cuda:0 and on cuda:1"):
            hg.ones(1, device="cuda") + hg.ones(1, device="cuda:1")
        assert hg.ones(1, device="cuda").to("cuda:1").item() == 1

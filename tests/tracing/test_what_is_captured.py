"""A traced function depends only on what it reads, and keeps nothing else alive."""

import gc
import logging
import weakref

import numpy as np
import pytest
from small_net import Net, thrice, train_step

import hotgrad as hg
from hotgrad import nn, optim

pytestmark = pytest.mark.filterwarnings("error")


def test_what_the_function_does_not_read_may_change_freely(capsys, caplog):
    class Trainer:
        def __init__(self):
            self.model, self.data = Net(), np.zeros(10**6)
            self.opt, self.settings = optim.SGD(self.model.parameters()), {"scale": 1.0}
            self.step, self.history, self.model.calls, self.model.losses = 0, [], 0, [0.0]

        @hg.function
        def advance(self):
            print("tracing")
            logging.getLogger("trainer").warning("tracing")
            self.model.train().parameters()
            return train_step(self.model, self.opt) * self.settings["scale"] / len(self.data)

    trainer = Trainer()
    for trainer.step in range(10):
        trainer.history.append(trainer.advance().item())
        trainer.model.calls = trainer.settings["epoch"] = trainer.data[0] = trainer.step
        trainer.model.losses.append(1.0)
        setattr(trainer, f"note_{trainer.step}", "unread")
    assert trainer.advance.cache_info()[:2] == (9, 1)
    assert (capsys.readouterr().out, caplog.messages) == ("tracing\n", ["tracing"])


def test_a_captured_tensor_is_an_input():
    f = hg.function(lambda: x * 2)
    for x in map(hg.tensor, (1.0, 2.0, 3.0)):
        assert f().item() == 2 * x.item()
    assert f.cache_info()[:2] == (2, 1)


def test_clearing_the_outer_cache_traces_an_inner_function_afresh(tmp_path):
    path = tmp_path / "scale"
    inner = hg.function(lambda x: x * float(path.read_text()))
    outer, x = hg.function(lambda x: inner(x) + 1), hg.tensor(1.0)
    path.write_text("2")
    assert [inner(x).item(), outer(x).item(), outer(x).item()] == [2, 3, 3]
    path.write_text("5")
    outer.cache_clear()
    assert outer(x).item() == 6


@pytest.mark.parametrize("cyclic", [False, True])
def test_a_traced_method_keeps_no_dropped_model(cyclic):
    class Learner(Net):
        @hg.function
        def step(self):
            self.train()
            return train_step(self, self.opt)

    remains = []
    for _ in range(5):
        model = Learner()
        model.opt = optim.Adam(model.parameters(), lr=optim.warmup(0.1, 5))
        if cyclic:
            model.head.owner, model.body = model, nn.Sequential(model.body, model.dropout.forward)
        thrice(model.step)
        remains += map(weakref.ref, (model, model.head.weight, model.opt))
    del model
    gc.collect()
    assert [each() for each in remains] == [None] * 15
    assert Learner.step.cache_info()[::3] == (10, 0)


def test_showing_the_graph_stores_nothing():
    box, log = {"h": hg.tensor(0.0)}, []

    @hg.function
    def f():
        box["h"] = box["h"] + 1
        log.append(box["h"])

    assert "add" in str(f.graph())
    assert (box["h"].item(), log) == (0, [])

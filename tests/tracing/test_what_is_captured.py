"""A traced function depends only on what it reads, and keeps nothing else alive."""

import gc
import logging
import sys
import time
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


def test_clearing_the_outer_cache_traces_an_inner_function_afresh(capsys):
    inner = hg.function(lambda x: print("traced") or x * 2)
    outer, x = hg.function(lambda x: inner(x) + 1), hg.tensor(1.0)
    assert [inner(x).item(), outer(x).item(), outer(x).item()] == [2, 3, 3]
    outer.cache_clear()
    assert (outer(x).item(), capsys.readouterr().out.count("traced")) == (3, 3)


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


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch["input_ids"] * batch["attention_mask"],
        lambda batch: batch.input_ids * batch.get("attention_mask"),
        lambda batch: (lambda input_ids, attention_mask, **_: input_ids * attention_mask)(**batch),
        lambda batch: hg.function(lambda x: x["input_ids"] * dict(x.items())["attention_mask"])(
            batch
        ),
    ],
)
def test_a_tokenizer_s_batch_is_replayed(read, tokenizer):
    traced = hg.function(read)
    for texts in (["a b", "c"], ["b", "c a"], ["c c", "a"]):
        batch = tokenizer(texts, padding=True, return_tensors="np")
        expected = batch["input_ids"] * batch["attention_mask"]
        assert traced(batch).tolist() == expected.tolist()
    assert traced.cache_info()[:2] == (2, 1)


def test_reading_a_batch_s_encodings_is_not(tokenizer):
    traced = hg.function(lambda batch: batch["input_ids"] * batch[0].ids[0])
    batches = [tokenizer([text], return_tensors="np") for text in "abc"]
    with pytest.warns(RuntimeWarning, match="Encoding"):
        assert [traced(batch).item() for batch in batches] == [4, 9, 16]


@pytest.fixture
def tokenizer():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"-": 1, "a": 2, "b": 3, "c": 4}, "-"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-")


def test_two_containers_that_become_one_are_told_apart():
    @hg.function
    def f(written, read):
        written["x"] = hg.ones(())
        return read["x"] * 2

    one = {"x": hg.zeros(())}
    assert [f({}, {**one}).item(), f({}, {**one}).item(), f(one, one).item()] == [0, 0, 2]


def test_a_result_shares_no_list_with_an_earlier_one():
    class Result(dict):
        def __init__(self, x):
            self["x"], self.notes = x, []

    traced = hg.function(lambda x: Result(-x))
    with pytest.warns(RuntimeWarning, match="a new Result"):
        first, second, third = thrice(traced, hg.ones(1))
    assert first.notes is not second.notes is not third.notes


def test_showing_a_graph_that_does_not_exist_stores_nothing_either():
    log = []

    @hg.function
    def f():
        now = time.time()
        log.append(now)

    with pytest.raises(TypeError, match=r"has no graph.*time\.time"):
        f.graph()
    assert log == []


def test_a_debugger_sees_the_lines_of_a_traced_call():
    scale, lines = [2.0], []

    def body(x):
        x = x + 1
        return x * scale[0]

    def debugger(frame, event, _):
        if event == "line" and frame.f_code is body.__code__:
            lines.append(frame.f_lineno - body.__code__.co_firstlineno)
        return debugger

    traced, usual = hg.function(body), sys.gettrace()
    sys.settrace(debugger)
    try:
        results = [traced(hg.ones(())).item() for scale[0] in (2.0, 2.0, 3.0)]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(usual)
    assert (results, lines) == ([4, 4, 6], [1, 2, 1, 2])

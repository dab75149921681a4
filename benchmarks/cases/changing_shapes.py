"""PyTorch loops whose shapes keep changing: ragged batches, and `generate`.

`python -m benchmarks.cases.changing_shapes` gives a quick look at both.
"""

import copy
import gc
import itertools
import random
import time

from ..harness.machine import resident_megabytes

SHAPES = list(itertools.product(range(2, 17), range(12, 72, 2)))  # 450, of batch and length
STEPS = 300
TOKENS = 2000
NEW_TOKENS = 24


def _bert_step(model, is_compiled):
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    run = torch.compile(model, backend="hotgrad") if is_compiled else model

    def step(batch):
        run(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _bert():
    import torch
    import transformers

    torch.manual_seed(0)
    torch.compiler.reset()
    config = transformers.BertConfig(
        vocab_size=TOKENS,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
    )
    return transformers.BertForSequenceClassification(config).train()


def _batch(size, length):
    import torch

    lengths = torch.linspace(length // 2, length, size)
    return {
        "input_ids": torch.randint(TOKENS, (size, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
        "labels": torch.randint(2, (size,)),
    }


def _compile(step):
    for shape in (3, 13), (5, 15), (7, 17):  # Dynamo compiles again when it sees a size change
        step(_batch(*shape))


def _ragged_batches():
    return itertools.starmap(_batch, random.Random(0).choices(SHAPES, k=STEPS))


def _race(works, arguments, clock):
    """The seconds that each took in all. They take turns, so that both meet the same noise."""
    totals = [0.0] * len(works)
    for argument in arguments:
        for place, work in enumerate(works):
            start = clock()
            work(argument)
            totals[place] += clock() - start
    return totals


def ragged_seconds(clock=time.perf_counter):
    """For eager PyTorch and for the backend, those of the first steps after compiling."""
    model = _bert()
    steps = [_bert_step(copy.deepcopy(model), is_compiled) for is_compiled in (False, True)]
    for step in steps:
        _compile(step)
    return _race(steps, _ragged_batches(), clock)


def ragged_growth():
    """The most megabytes by which the process grows during those steps."""
    _compile(step := _bert_step(_bert(), True))
    gc.collect()
    before = most = resident_megabytes()
    for batch in _ragged_batches():
        step(batch)
        most = max(most, resident_megabytes())
    return most - before


def generate_seconds(clock=time.perf_counter):
    """For eager PyTorch and for the backend. Each length of a prompt or a cache is a new one."""
    import torch
    import transformers

    torch.manual_seed(0)
    torch.compiler.reset()
    config = transformers.LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    eager = transformers.LlamaForCausalLM(config).eval()
    ours = copy.deepcopy(eager)
    ours.forward = torch.compile(ours.forward, backend="hotgrad")

    def generator(model, count=NEW_TOKENS):
        options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return lambda ids: model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    prompts = (torch.randint(3, TOKENS, (1, length)) for length in (4, 6, 9))
    for ids in prompts:
        assert torch.equal(generator(eager, 5)(ids), generator(ours, 5)(ids))
    prompts = (torch.randint(3, TOKENS, (1, length)) for length in range(16, 200, NEW_TOKENS))
    return _race([generator(eager), generator(ours)], prompts, clock)


RACES = {"ragged batches": ragged_seconds, "generate": generate_seconds}

if __name__ == "__main__":
    print(f"ragged batches: the process grew by {ragged_growth():.0f} MB")
    for name, measure in RACES.items():
        eager, ours = measure()
        print(f"{name}: eager {eager:.2f} s, hotgrad {ours:.2f} s: {eager / ours:.2f}x")

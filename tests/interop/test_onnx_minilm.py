"""all-MiniLM-L6-v2, with its published weights, exports with a free batch and length."""

import numpy as np
import pytest
from onnx_running import RUNTIME_ERRORS, load

import hotgrad as hg

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
LAYERS, HEADS = 6, 12


def encoder(weights):
    def pair(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def add_and_norm(x, update, name):
        total = x + hg.linear(update, *pair(f"{name}.dense"))
        return hg.layer_norm(total, *pair(f"{name}.LayerNorm"), eps=1e-12)

    def encode(batch):
        ids, is_token = batch["input_ids"], batch["attention_mask"] == 1
        rows, length = ids.shape
        x = hg.embedding(ids, weights["embeddings.word_embeddings.weight"])
        x += hg.embedding(
            batch["token_type_ids"], weights["embeddings.token_type_embeddings.weight"]
        )
        x += weights["embeddings.position_embeddings.weight"][:length]
        x = hg.layer_norm(x, *pair("embeddings.LayerNorm"), eps=1e-12)
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            q, k, v = (
                hg.linear(x, *pair(f"{layer}.attention.self.{name}"))
                .reshape(rows, length, HEADS, -1)
                .swapaxes(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = hg.attention(q, k, v, mask=is_token[:, None, None]).swapaxes(1, 2)
            x = add_and_norm(x, mixed.reshape(rows, length, -1), f"{layer}.attention.output")
            inner = hg.gelu(hg.linear(x, *pair(f"{layer}.intermediate.dense")))
            x = add_and_norm(x, inner, f"{layer}.output")
        return x

    return encode


def tokens(rows, length):
    rng = np.random.default_rng(length)
    return {
        "input_ids": rng.integers(1000, 30000, (rows, length)),
        "token_type_ids": rng.integers(0, 2, (rows, length)),
        "attention_mask": (np.arange(length) < length - 3 * np.arange(rows)[:, None]).astype(int),
    }


def test_it_matches_hotgrad_and_transformers(tmp_path):
    theirs = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    ours = encoder({name: hg.tensor(x.numpy()) for name, x in theirs.state_dict().items()})
    axes = {f"batch.{name}": {1: "length"} for name in tokens(2, 4)}
    hg.export_onnx(ours, (tokens(2, 4),), tmp_path / "minilm.onnx", dynamic_axes=axes)
    model = load(tmp_path / "minilm.onnx")
    for sizes in (1, 1), (2, 7), (5, 130):
        batch = tokens(*sizes)
        (found,) = model(**{f"batch.{name}": x for name, x in batch.items()})
        with torch.no_grad():
            published = theirs(**{name: torch.from_numpy(x) for name, x in batch.items()})[0]
        for expected in ours({name: hg.tensor(x) for name, x in batch.items()}), published:
            np.testing.assert_allclose(found, expected.numpy(), rtol=0, atol=1e-4, strict=True)
    with pytest.raises(RUNTIME_ERRORS):  # it has 512 positions
        model(*tokens(1, 513).values())

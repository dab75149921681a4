"""A Llama-style language model on published bfloat16 weights, with LoRA and a key-value cache."""

import json
from collections.abc import Iterator
from typing import Any

from text_files import model_file

import hotgrad as hg
from hotgrad import nn

ADAPTED = "self_attn.q_proj", "self_attn.v_proj"
# Settings of other variants, with the only value that the model below implements.
FIXED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
}
Cache = tuple[hg.Variable, hg.Variable]  # a layer's keys and values


class Adapter(nn.Module):
    """LoRA: a trained update of low rank to a frozen weight. It starts as zero."""

    def __init__(self, outputs: int, inputs: int, rank: int) -> None:
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: hg.Tensor) -> Any:
        """What to add to the frozen layer's output."""
        return self.up(self.down(x))


class Llama(nn.Module):
    """Its only parameters are the adapters. The published weights are plain tensors."""

    def __init__(self, name: str, rank: int = 0) -> None:
        self.config = config = json.loads(model_file(name, "config.json").read_bytes())
        rope = config.get("rope_parameters") or config
        for key, value in (FIXED_SETTINGS | {"rope_type": "default"}).items():
            if (found := (config | rope).get(key, value)) != value:
                raise ValueError(f"the model's {key} is {found!r}; only {value!r} works")
        self.base = rope.get("rope_theta", 10000.0)
        self.head_width = (
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        )
        self.weights = hg.load(model_file(name, "model.safetensors"), widen=False)
        self.layers = [f"model.layers.{at}." for at in range(config["num_hidden_layers"])]
        self.adapters = {
            layer + part: Adapter(*self.weights[f"{layer}{part}.weight"].shape, rank)
            for layer in self.layers
            for part in (ADAPTED if rank else ())
        }

    def linear(self, name: str, x: hg.Tensor) -> hg.Tensor:
        """The inputs stay float32, and the weight is read in bfloat16 as it lies."""
        y = hg.linear(x, self.weights[f"{name}.weight"])
        return y + self.adapters[name](x) if name in self.adapters else y

    def norm(self, name: str, x: hg.Tensor) -> hg.Tensor:
        """RMSNorm."""
        return hg.rms_norm(x, self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def attend(self, layer: str, x: hg.Tensor, start: Any, cache: Cache | None) -> hg.Tensor:
        """Causal attention, of tokens that stand from position `start` on."""
        batch, length, _ = x.shape
        q, k, v = (
            self.linear(f"{layer}self_attn.{part}_proj", x)
            .reshape(batch, length, -1, self.head_width)
            .swapaxes(1, 2)
            for part in "qkv"
        )
        positions = start + hg.arange(length)
        q, k = hg.rope(q, positions, base=self.base), hg.rope(k, positions, base=self.base)
        if cache is not None:
            k, v = (
                kept.assign(kept.at[:, :, positions].set(new))
                for kept, new in zip(cache, (k, v), strict=True)
            )
        mixed = hg.attention(q, k, v, causal=True, query_offset=start)
        return self.linear(
            f"{layer}self_attn.o_proj", mixed.swapaxes(1, 2).reshape(batch, length, -1)
        )

    def forward(self, ids: Any, start: Any = 0, caches: list[Cache] | None = None) -> hg.Tensor:
        """The logits after each of (batch, length) tokens, or with caches after the last."""
        table = self.weights["model.embed_tokens.weight"]
        x = hg.embedding(ids, table).astype("float32")
        for number, layer in enumerate(self.layers):
            cache = caches[number] if caches else None
            x = x + self.attend(layer, self.norm(f"{layer}input_layernorm", x), start, cache)
            y = self.norm(f"{layer}post_attention_layernorm", x)
            y = hg.silu(self.linear(f"{layer}mlp.gate_proj", y)) * self.linear(
                f"{layer}mlp.up_proj", y
            )
            x = x + self.linear(f"{layer}mlp.down_proj", y)
        x = self.norm("model.norm", x[:, -1] if caches else x)
        return hg.linear(x, self.weights.get("lm_head.weight", table))


class Generator:
    """Continues prompts, of up to `slots` tokens with their continuation."""

    def __init__(self, model: Llama, slots: int) -> None:
        shape = 1, model.config["num_key_value_heads"], slots, model.head_width
        self.caches = [
            (
                hg.Variable(hg.zeros(shape), trainable=False),
                hg.Variable(hg.zeros(shape), trainable=False),
            )
            for _ in model.layers
        ]
        # The position is a tensor, so one trace serves every token, and writes the caches in place.
        self.slots, self.step = slots, hg.function(model)

    def tokens(self, prompt: list[int], temperature: float = 0.0) -> Iterator[int]:
        """Each is drawn from the 40 likeliest, or at temperature 0 is the likeliest."""
        logits = self.step(hg.tensor([prompt]), hg.tensor(0), self.caches)[0]
        for position in range(len(prompt), self.slots):
            best, ids = hg.top_k(logits, min(40, logits.size))
            token = int(ids[hg.random.categorical(best / temperature) if temperature else 0])
            yield token
            logits = self.step(hg.tensor([[token]]), hg.tensor(position), self.caches)[0]

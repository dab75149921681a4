"""Fine-tune a GPT-2 model on a text file, then sample from it.

    python examples/finetune_gpt2.py book.txt --prompt "It was"

It saves as it goes. Stop it at any time, and the same command carries on.
"""

import argparse
import json
from typing import Any

import numpy as np
from resumable import Run, run_command
from text_files import TrainingText, add_text_options, model_file

import hotgrad as hg
from hotgrad import nn

# Settings of other GPT-2 variants, with the only value that the model below implements.
FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Block(nn.Module):
    """Causal self-attention, then a two-layer network, each added to its input."""

    def __init__(self, config: dict[str, Any]) -> None:
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        inner = config.get("n_inner") or 4 * width
        self.heads, self.attention_dropout = config["n_head"], config["attn_pdrop"]
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        self.mlp = {"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)}
        self.dropout = nn.Dropout(config["resid_pdrop"])

    def forward(self, x: hg.Tensor) -> hg.Tensor:
        """Transform (batch, length, width)."""
        heads = hg.reshape(self.attn["c_attn"](self.ln_1(x)), (*x.shape[:2], 3, self.heads, -1))
        q, k, v = hg.unstack(hg.permute_dims(heads, (2, 0, 3, 1, 4)))
        dropout = self.attention_dropout if self.training else 0.0
        mixed = hg.swapaxes(hg.attention(q, k, v, causal=True, dropout=dropout), 1, 2)
        x = x + self.dropout(self.attn["c_proj"](hg.reshape(mixed, x.shape)))
        hidden = hg.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return hg.add(x, self.dropout(self.mlp["c_proj"](hidden)))


class GPT2(nn.Module):
    """The language model, with the parameter names of Hugging Face's."""

    def __init__(self, config: dict[str, Any]) -> None:
        for name, value in FIXED_SETTINGS.items():
            if config.get(name, value) != value:
                raise ValueError(f"the model's {name} is {config[name]!r}; only {value!r} works")
        self.context: int = config["n_positions"]
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(self.context, config["n_embd"])
        self.dropout = nn.Dropout(config["embd_pdrop"])
        self.h = nn.Sequential(*(Block(config) for _ in range(config["n_layer"])))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def forward(self, ids: Any, last_only: bool = False) -> hg.Tensor:
        """The logits of the token after each of (batch, length) tokens, or after the last."""
        x = self.h(self.dropout(self.wte(ids) + self.wpe(hg.arange(ids.shape[1]))))
        return hg.linear(self.ln_f(x[:, -1] if last_only else x), self.wte.weight)


def load_pretrained(name: str) -> GPT2:
    """The model with its published weights."""
    model = GPT2(json.loads(model_file(name, "config.json").read_bytes()))
    weights = {}
    for key, value in hg.load(model_file(name, "model.safetensors")).items():
        if not key.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight")):  # masks, a tie
            # GPT-2's dense layers, named c_..., store their weights as (in, out).
            weights[key.removeprefix("transformer.")] = value.T if ".c_" in key else value
    model.load_state_dict(weights)
    return model


def sample(model: GPT2, ids: list[int], count: int) -> list[int]:
    """`ids` and `count` more tokens, each drawn from the 40 likeliest."""
    model.eval()
    ids = list(ids)
    for _ in range(count):
        logits = model(np.array([ids[-model.context :]]), last_only=True)[0]
        best, tokens = hg.top_k(logits, min(40, logits.size))
        ids.append(int(tokens[hg.random.categorical(best / 0.8)]))
    return ids


def train(args: argparse.Namespace) -> None:
    """Fine-tune, from the checkpoint if there is one, and print a sample."""
    text, model = TrainingText(args), load_pretrained(args.model)
    text.check_fits(model.context)
    hg.random.seed(args.seed)
    climb = args.steps // 10
    lr = hg.optim.warmup(hg.optim.cosine_decay(args.lr, args.steps - climb), climb)
    opt = hg.optim.AdamW(model.parameters(), lr=lr)
    run = Run(args.out, model, opt, text.settings)

    @hg.function
    def step(windows: Any) -> hg.Tensor:
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(model(windows[:, :-1]), windows[:, 1:])
        grads, _ = hg.optim.clip_by_global_norm(tape.gradient(loss, opt.params), 1.0)
        opt.step(grads)
        return loss

    run.train(lambda: step(text.windows()), args.steps, args.save_every)
    print(f"The loss is plotted in {run.plot}. A sample:\n")
    text.show(sample(model, text.prompt(), args.sample_tokens))


def main(argv: list[str] | None = None) -> None:
    """Read the command line and train."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser, "distilbert/distilgpt2", "runs/finetune_gpt2", lr=1e-4)
    run_command(train, parser.parse_args(argv))


if __name__ == "__main__":
    main()

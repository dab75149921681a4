"""Fine-tune a published language model on a text file, in an ordinary PyTorch loop.

    python examples/finetune_in_pytorch.py book.txt

One line of it is about hotgrad. `--eager` leaves that line out, so that you can compare the speed.
"""

import argparse
import sys
from pathlib import Path

import torch
from resumable import positive
from text_files import read_text
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer


def train(args: argparse.Namespace) -> None:
    """Fine-tune, and save the model as `from_pretrained` reads it."""
    text = read_text(args.text, args.encoding)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < args.length:
        raise ValueError(
            f"{args.text} has {len(tokens)} tokens, too few for --length {args.length}"
        )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if args.length > (context := model.config.max_position_embeddings):
        raise ValueError(f"--length {args.length} is more than the model's {context} tokens")
    if args.gradient_checkpointing:
        model.activation_checkpointing_enable()
    args.out.mkdir(parents=True, exist_ok=True)  # now, so that a bad folder costs no training

    forward = model if args.eager else torch.compile(model, backend="hotgrad")

    torch.manual_seed(args.seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    windows = tokens.unfold(0, args.length, 1)
    for _ in (progress := trange(args.steps, unit="step")):
        batch = windows[torch.randint(len(windows), (args.batch_size,))]
        loss = forward(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    print(f"The last loss was {loss.item():.3f}. The model is in {args.out}")


def main(argv: list[str] | None = None) -> None:
    """Read the command line and train."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("--encoding", help="needed if it is not UTF-8 and has no byte order mark")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/finetune_in_pytorch"))
    parser.add_argument("--eager", action="store_true", help="run in PyTorch alone")
    parser.add_argument(
        "--gradient-checkpointing", action="store_true", help="save memory by running layers twice"
    )
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=128, help="tokens in each sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    try:
        train(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

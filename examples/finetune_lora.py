"""Fine-tune a language model in bfloat16 on a text file with LoRA, then generate from it.

    python examples/finetune_lora.py book.txt --prompt "It was"

It saves as it goes. Stop it at any time, and the same command carries on.
"""

import argparse
from typing import Any

from llama import Generator, Llama
from resumable import Run, positive, run_command
from text_files import TrainingText, add_text_options

import hotgrad as hg


def train(args: argparse.Namespace) -> None:
    """Fine-tune, from the checkpoint if there is one, and print a sample."""
    text = TrainingText(args)
    hg.random.seed(args.seed)
    model = Llama(args.model, args.rank)
    text.check_fits(model.config["max_position_embeddings"])
    opt = hg.optim.AdamW(model.parameters(), lr=hg.optim.one_cycle(args.lr, args.steps))
    run = Run(args.out, model, opt, text.settings | {"rank": args.rank})

    @hg.function
    def step(windows: Any) -> hg.Tensor:
        with hg.GradientTape() as tape, hg.autocast():
            loss = hg.softmax_cross_entropy(model(windows[:, :-1]), windows[:, 1:])
        opt.step(tape.gradient(loss, opt.params))
        return loss

    run.train(lambda: step(text.windows()), args.steps, args.save_every)
    prompt = text.prompt()
    generator = Generator(model, len(prompt) + args.sample_tokens)
    print(f"The loss is plotted in {run.plot}. A sample:\n")
    text.show([*prompt, *generator.tokens(prompt, temperature=0.8)])


def main(argv: list[str] | None = None) -> None:
    """Read the command line and train."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", "runs/finetune_lora", lr=2e-3)
    parser.add_argument("--rank", type=positive, default=8, help="of each adapter")
    run_command(train, parser.parse_args(argv))


if __name__ == "__main__":
    main()

"""Train a small diffusion model on Fashion-MNIST, and save a sheet of samples.

    python examples/diffusion.py /usr/share/datasets/fashion-mnist

It saves as it goes. Stop it at any time, and the same command carries on.
"""

import argparse
import math
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from fashion_mnist import read_split
from matplotlib.image import imsave
from resumable import Run, positive, run_command
from tqdm import tqdm

import hotgrad as hg
from hotgrad import nn

WIDTH = 32  # channels at full size
TIME_WIDTH = 64
SHEET = 8  # samples along each side


class Block(nn.Module):
    """Two convolutions and a residual. Between them, each channel is told the noise level."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(8, count), nn.SiLU(), nn.Conv2d(count, outputs, 3, padding=1)
            )
            for count in (inputs, outputs)
        )
        self.from_time = nn.Linear(TIME_WIDTH, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: hg.Tensor, time: hg.Tensor) -> Any:
        """Transform (batch, channels, height, width)."""
        return self.shortcut(x) + self.second(
            self.first(x) + self.from_time(time)[:, :, None, None]
        )


class UNet(nn.Module):
    """Works at 28, 14 and 7 pixels a side. The way up also gets what the way down saw."""

    def __init__(self) -> None:
        self.time = nn.Sequential(nn.Linear(32, TIME_WIDTH), nn.SiLU())
        self.stem, self.middle = nn.Conv2d(1, WIDTH, 3, padding=1), Block(2 * WIDTH, 2 * WIDTH)
        self.down = [Block(WIDTH, WIDTH), Block(WIDTH, 2 * WIDTH)]
        self.enlarge = [nn.ConvTranspose2d(2 * WIDTH, count, 2, 2) for count in (2 * WIDTH, WIDTH)]
        self.up = [Block(4 * WIDTH, 2 * WIDTH), Block(2 * WIDTH, WIDTH)]
        self.head = nn.Sequential(nn.GroupNorm(8, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 1, 1))

    def forward(self, noisy: hg.Tensor, angles: hg.Tensor) -> Any:
        """Estimate the slope by the angle of `noisy = cos(angle) * image + sin(angle) * noise`."""
        phases = angles.reshape(-1, 1) * hg.arange(1, 17)
        time = self.time(hg.concat([hg.sin(phases), hg.cos(phases)], 1))
        x, skips = self.stem(noisy), []
        for block in self.down:
            skips.append(block(x, time))
            x = hg.avg_pool2d(skips[-1], 2)
        x = self.middle(x, time)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(hg.concat([enlarge(x), skips.pop()], 1), time)
        return self.head(x)


def sample(model: UNet, steps: int) -> hg.Tensor:
    """Turn pure noise, at a quarter turn, back to images at angle zero. This is DDIM."""
    x, slope_of = hg.random.normal((SHEET**2, 1, 28, 28)), hg.function(model)
    angles = np.linspace(math.pi / 2, 0, steps + 1).tolist()
    for now, then in tqdm(pairwise(angles), desc="sampling", total=steps):
        x = math.cos(now - then) * x - math.sin(now - then) * slope_of(x, hg.full(len(x), now))
    return x


def train(args: argparse.Namespace) -> None:
    """Train, from the checkpoint if there is one, and draw samples."""
    images, _ = read_split(args.data, "train")
    hg.random.seed(args.seed)
    model = UNet()
    opt = hg.optim.AdamW(model.parameters(), lr=hg.optim.one_cycle(args.lr, args.steps))
    settings = {name: vars(args)[name] for name in ("steps", "batch_size", "lr", "seed")}
    run = Run(args.out, model, opt, settings | {"images": len(images)})

    @hg.function
    def step(pixels: Any) -> hg.Tensor:
        clean, noise = pixels.astype("float32") / 127.5 - 1, hg.random.normal(pixels.shape)
        angles = hg.random.uniform((len(pixels), 1, 1, 1), high=math.pi / 2)
        cos, sin = hg.cos(angles), hg.sin(angles)
        with hg.GradientTape() as tape:
            loss = hg.mse_loss(model(cos * clean + sin * noise, angles), cos * noise - sin * clean)
        opt.step(tape.gradient(loss, opt.params))
        return loss

    def next_step() -> hg.Tensor:
        loss: hg.Tensor = step(images[hg.random.randint(args.batch_size, high=len(images)).numpy()])
        return loss

    run.train(next_step, args.steps, args.save_every)
    sheet = sample(model, args.sample_steps).reshape(SHEET, SHEET, 28, 28).swapaxes(1, 2)
    imsave(args.out / "samples.png", sheet.reshape(SHEET * 28, -1).numpy(), -1, 1, "gray")
    print(f"The loss is plotted in {run.plot}, and the samples are in {args.out / 'samples.png'}")


def main(argv: list[str] | None = None) -> None:
    """Read the command line and train."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion"))
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--save-every", type=positive, default=200)
    parser.add_argument("--batch-size", type=positive, default=32)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample-steps", type=positive, default=40)
    run_command(train, parser.parse_args(argv))


if __name__ == "__main__":
    main()

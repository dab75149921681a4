"""Train a small convolutional network on Fashion-MNIST.

    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist

It saves after every epoch. Stop it at any time, and the same command carries on.
"""

import argparse
import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from resumable import Run, positive, run_command
from tqdm import tqdm

import hotgrad as hg
from hotgrad import nn

Bytes = NDArray[np.uint8]


def read_idx(folder: Path, stem: str, axes: int) -> Bytes:
    """The array in an IDX file of bytes, gzipped or not."""
    # Some archive tools unpack "images-idx3-ubyte.gz" as "images.idx3-ubyte".
    names = [f"{stem}{mark}idx{axes}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} holds neither {names[0]} nor {names[1]}")
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
    start = 4 + 4 * axes
    if len(data) < start or data[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes")
    shape = np.frombuffer(data, ">u4", axes, offset=4).tolist()
    if len(data) - start != math.prod(shape):
        raise ValueError(f"{path} has {len(data) - start} bytes of data for the shape {shape}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_split(folder: Path, split: str) -> tuple[Bytes, Bytes]:
    """Images as (count, 1, 28, 28), and their labels."""
    images, labels = read_idx(folder, f"{split}-images", 3), read_idx(folder, f"{split}-labels", 1)
    if images.shape != (len(labels), 28, 28) or not len(labels):
        raise ValueError(
            f"expected one 28x28 image for each of {len(labels)} {split} labels, "
            f"got the shape {images.shape}"
        )
    return images[:, None], labels


def make_model() -> nn.Module:
    """Two convolutions and two dense layers."""
    return nn.Sequential(
        lambda pixels: (hg.astype(pixels, np.float32) - 73) / 90,  # the data's mean and deviation
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def accuracy(model: nn.Module, images: Bytes, labels: Bytes) -> float:
    """The share of images that the model gets right."""
    model.eval()
    batches = np.array_split(images, math.ceil(len(images) / 250))
    guesses = [hg.argmax(model(batch), axis=-1).numpy() for batch in batches]
    model.train()
    return float(np.mean(np.concatenate(guesses) == labels))


def train(args: argparse.Namespace) -> None:
    """Train, from the checkpoint if there is one."""
    images, labels = read_split(args.data, "train")
    test = read_split(args.data, "t10k")
    per_epoch = math.ceil(len(images) / args.batch_size)
    hg.random.seed(args.seed)
    model = make_model()
    climb = per_epoch // 4
    lr = hg.optim.warmup(hg.optim.cosine_decay(args.lr, args.epochs * per_epoch - climb), climb)
    opt = hg.optim.AdamW(model.parameters(), lr=lr)
    settings = {name: vars(args)[name] for name in ("epochs", "batch_size", "lr", "seed")}
    run = Run(args.out, model, opt, settings | {"images": len(images)})

    @hg.function
    def step(x: Any, y: Any) -> hg.Tensor:
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(model(x), y)
        opt.step(tape.gradient(loss, opt.params))
        return loss

    for epoch in range(len(run.losses) // per_epoch, args.epochs):
        order = hg.random.permutation(len(images)).numpy()
        starts = range(0, len(images), args.batch_size)
        progress = tqdm(starts, desc=f"epoch {epoch + 1}/{args.epochs}", unit="step")
        for start in progress:
            batch = order[start : start + args.batch_size]
            run.losses.append(float(step(images[batch], labels[batch])))
            progress.set_postfix(loss=f"{run.losses[-1]:.3f}", refresh=False)
        run.save()
    print(f"Test accuracy: {accuracy(model, *test):.2%}. The loss is plotted in {run.plot}")


def main(argv: list[str] | None = None) -> None:
    """Read the command line and train."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with the four IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/fashion_mnist"))
    parser.add_argument("--epochs", type=positive, default=5)
    parser.add_argument("--batch-size", type=positive, default=96)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    run_command(train, parser.parse_args(argv))


if __name__ == "__main__":
    main()

"""The bookkeeping that the training examples share: progress, a checkpoint and a plot."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import hotgrad as hg


class Run:
    """A training run kept in `folder`. If one was started there, this carries on from it."""

    def __init__(
        self, folder: Path, model: hg.nn.Module, opt: hg.optim.Optimizer, settings: dict[str, Any]
    ) -> None:
        self.model, self.opt, self.settings = model, opt, settings
        self.checkpoint = folder / "checkpoint.safetensors"
        self.plot = folder / "loss.png"
        self.losses: list[float] = []
        folder.mkdir(parents=True, exist_ok=True)
        if self.checkpoint.exists():
            self._resume()

    def _resume(self) -> None:
        state = hg.load(self.checkpoint)
        if state.get("settings") != self.settings:
            raise ValueError(
                f"{self.checkpoint} belongs to a run with {state.get('settings')}, not "
                f"{self.settings}: use the same settings, or another --out folder"
            )
        self.model.load_state_dict(state["model"])
        self.opt.load_state_dict(state["optimizer"])
        hg.random.set_state(state["random"])
        self.losses = state["losses"].numpy().tolist()
        print(f"Resuming after step {len(self.losses)}")

    def train(self, step: Callable[[], hg.Tensor], steps: int, save_every: int) -> None:
        """Call `step`, which gives its loss, until the run has `steps` steps in all."""
        done = len(self.losses)
        progress = tqdm(range(done + 1, steps + 1), initial=done, total=steps, unit="step")
        for number in progress:
            self.losses.append(float(step()))
            progress.set_postfix(loss=f"{self.losses[-1]:.3f}", refresh=False)
            if number % save_every == 0 or number == steps:
                self.save()

    def save(self) -> None:
        """Write the checkpoint and redraw the plot."""
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.opt.state_dict(),
            "random": hg.random.get_state(),
            "losses": np.array(self.losses),
            "settings": self.settings,
        }
        hg.save(self.checkpoint, state)
        self._draw()

    def _draw(self) -> None:
        steps = np.arange(1, len(self.losses) + 1)
        window = max(1, len(steps) // 50)
        means = np.convolve(self.losses, np.ones(window) / window, mode="valid")
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(steps, self.losses, color="C0", alpha=0.25, label="each step")
        axes.plot(steps[window - 1 :], means, color="C0", label=f"mean of the last {window}")
        axes.set(xlabel="step", ylabel="training loss")
        axes.legend()
        figure.savefig(self.plot)


def positive(text: str) -> int:
    """An argparse type for counts."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_command(train: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Train, and end with a message in place of a traceback if the input is bad."""
    try:
        train(args)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command carries on from the last checkpoint.")

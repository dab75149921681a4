"""The manual's recipes run on hotgrad, and give the losses that they give without it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import hotgrad.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")
PAGE = (Path(__file__).parents[2] / "docs/pytorch-recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


def check(recipe, run=lambda scope: scope["loss"], definitions=""):
    """Run it with its line that compiles and without. Give the backend's report."""
    report, losses, products = hotgrad.torch.Explanation(), [], []
    for code in recipe, recipe.replace('backend="hotgrad"', "disable=True"):
        torch.compiler.reset()
        torch.manual_seed(0)
        with (
            mock.patch.object(hotgrad.torch, "Explanation", lambda: report),
            mock.patch.object(torch.Tensor, "backward", autospec=True) as backward,
        ):
            backward.side_effect = lambda loss, *args, **kwargs: _backward(loss, losses, products)
            sys.modules["recipe"] = ModuleType("recipe")  # which Dynamo imports
            exec(definitions + code, scope := vars(sys.modules["recipe"]))
            losses.append(run(scope))
    half = len(losses) // 2
    assert half > 4 and losses[:half] == pytest.approx(losses[half:], rel=1e-5)
    assert not any(products[: half - 1]) and all(products[half - 1 :])
    assert report.on_hotgrad["linear"] >= 2
    return report


def _backward(loss, losses, products):
    """Note the loss, and whether PyTorch's own kernels take any product for its gradient."""
    steps, waiting = set(), [loss.grad_fn]
    while waiting:
        steps.add(step := waiting.pop())
        waiting += [x for x, _ in step.next_functions if x is not None and x not in steps]
    losses.append(loss.item())
    products.append(any("mmbackward" in step.name().lower() for step in steps))
    torch.autograd.backward(loss)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_hugging_face_s_trainer():
    pytest.importorskip("accelerate")
    report = check(RECIPES["Hugging Face's Trainer"])
    assert report.graphs == 1 and report.on_hotgrad["cross_entropy_loss"] == 1


def test_peft():
    pytest.importorskip("peft")
    definitions = RECIPES["Hugging Face's Trainer"].partition("model = tiny_llama()")[0]
    report = check(RECIPES["PEFT"], definitions=definitions)
    assert report.graphs == 1 and report.on_hotgrad["linear"] == 8 + 4
    assert Path("adapter/adapter_model.safetensors").exists()


def test_lightning():
    pytest.importorskip("lightning")
    assert check(RECIPES["Lightning"]).on_hotgrad["cross_entropy_loss"] == 1


def run_a_rank(rank, folder):
    places = (Path(folder, name).as_uri() for name in ("compiled", "eager"))
    recipe = RECIPES["DistributedDataParallel"]
    report = check(recipe, lambda scope: scope["work"](rank, 2, next(places)))
    assert report.graphs > 1 and not report.in_pytorch, report


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), tmp_path] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=os.environ | settings) for command in commands]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()


if __name__ == "__main__":
    run_a_rank(int(sys.argv[1]), sys.argv[2])

"""Running a PyTorch model eagerly and on the back end, side by side."""

import copy

import torch

from hotgrad.torch import backend


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, backend=backend)


def assert_same(found, expected, what="", precision=None):
    """Within a thousand roundings of the largest element, or of 0.1 if that is more."""
    assert (found is None) == (expected is None), what
    if expected is None:
        return
    bound = 0
    if expected.is_floating_point() and expected.numel():
        scale = max(expected.detach().nan_to_num(0, 0, 0).abs().max().item(), 0.1)
        bound = 1000 * torch.finfo(precision or expected.dtype).eps * scale
    torch.testing.assert_close(
        found, expected, rtol=0, atol=bound, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def check_training(model, batches, loss_of=lambda model, batch: model(*batch), precision=None):
    """Compare each step's loss and gradients, and the final state. Give the compiled twin."""
    twin = copy.deepcopy(model)
    callables = compiled(twin), model
    optimizers = [torch.optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (twin, model)]
    for step, batch in enumerate(batches):
        losses = [loss_of(each, batch) for each in callables]
        assert_same(*losses, f"loss at step {step}", precision)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for (name, ours), theirs in zip(twin.named_parameters(), model.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad, f"gradient of {name} at step {step}", precision)
    for name, theirs in model.state_dict().items():
        assert_same(twin.state_dict()[name], theirs, name, precision)
    return callables[0]

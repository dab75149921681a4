"""Fixtures and settings that the tests share."""

from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

if find_spec("hypothesis"):  # the GPU's tests do without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=150
    )
    settings.register_profile("emulated", settings.get_profile("seeded"), max_examples=20)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def chosen_microkernel(pytestconfig):
    if name := pytestconfig.option.microkernel:
        from hotgrad.kernels.launchers import microkernels

        if name in microkernels.available():
            microkernels.force(name)
        else:
            module = module_from_spec(spec := spec_from_file_location(Path(name).stem, name))
            spec.loader.exec_module(module)
            microkernels.force(microkernels.Microkernel(name, module))


@pytest.fixture(params=["planned", "unplanned"])
def each_way(request, monkeypatch):
    """The PyTorch backend runs all shapes as it does the common ones, or as it does the rare."""
    choice = "hotgrad.interop.torch.shape_plans.ShapePlans.is_worth_a_plan"
    monkeypatch.setattr(choice, lambda *_: request.param == "planned")
    return request.param


@pytest.fixture
def thread_counts():
    """Iterating over this sets each count in turn."""
    import hotgrad as hg  # only now, since `pytest --benchmark` loads this file too

    def counts():
        for count in (1, 2, 3, 7, 64):
            hg.set_num_threads(count)
            yield count

    usual = hg.get_num_threads()
    yield counts()
    hg.set_num_threads(usual)

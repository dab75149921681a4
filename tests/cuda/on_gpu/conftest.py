"""These tests run under `pytest --cuda=simulator`, `--cuda=compiled` or `--cuda=gpu`."""

import pytest

import hotgrad as hg


@pytest.fixture(autouse=True, scope="session")
def mode(pytestconfig):
    if pytestconfig.option.cuda == "compiled":
        import host_driver

        host_driver.install()
        hg.devices.configure_cuda(matmul="numba")
    return pytestconfig.option.cuda


@pytest.fixture
def real_gpu(mode):
    if mode != "gpu":
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True)
def configure():
    """Changes the GPU's settings for one test, which must leave no fault behind."""
    usual = hg.devices.configure_cuda()
    yield hg.devices.configure_cuda
    hg.devices.configure_cuda(**usual)
    hg.zeros(1, device="cuda").device.synchronize()


@pytest.fixture
def driver_calls(monkeypatch):
    """The name and arguments of each call to the driver from now on."""
    from hotgrad.kernels.cuda.runtime.driver import Driver

    calls, call = [], Driver.call

    def noted(self, *arguments):
        calls.append(arguments)
        call(self, *arguments)

    monkeypatch.setattr(Driver, "call", noted)
    return calls

"""These tests run under `pytest --cuda=simulator`, `--cuda=compiled` or `--cuda=gpu`."""

import pytest

import hotgrad as hg


@pytest.fixture(autouse=True, scope="session")
def mode(pytestconfig, tmp_path_factory):
    if pytestconfig.option.cuda == "compiled":
        import host_driver

        host_driver.install()
        hg.devices.configure_cuda(matmul="numba")
    if pytestconfig.option.cuda != "gpu":
        import cudnn_stand_in

        cudnn_stand_in.install(tmp_path_factory.mktemp("verdicts"))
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


class Spy:
    """Stands in for a library, and notes each call before it passes it on."""

    def __init__(self, library):
        self.library, self.calls = library, []

    def __getattr__(self, name):
        def noted(*arguments):
            self.calls.append((name, *arguments))
            return getattr(self.library, name)(*arguments)

        return noted


@pytest.fixture
def driver_calls():
    """The name and arguments of each call to the driver from now on."""
    from hotgrad.kernels.cuda.runtime.gpu import gpu_at

    gpu = gpu_at(0)
    gpu.driver.library = spy = Spy(gpu.driver.library)
    gpu.find_entries()
    yield spy.calls
    gpu.driver.library = spy.library
    gpu.find_entries()


@pytest.fixture
def stream():
    """Another library's, which does not wait for ours by itself."""
    from hotgrad.kernels.cuda.runtime.gpu import gpu_at

    with gpu_at(0) as gpu:
        return gpu.driver.ask("cuStreamCreate", 1)


@pytest.fixture
def library(mode, configure, monkeypatch):
    """Products go to cuBLAS. Without a GPU that is a stand-in, which lists its `calls`."""
    from column_major import ColumnMajor

    from hotgrad.kernels.cuda.planning import templates_of
    from hotgrad.kernels.cuda.runtime import cublas
    from hotgrad.kernels.cuda.runtime.gpu import gpu_at

    configure(matmul="cublas")
    if mode == "gpu":
        yield None
        return
    stand_in = ColumnMajor()
    monkeypatch.setattr(cublas, "library", lambda: stand_in)
    monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 512)
    yield stand_in
    cublas._entry_and_handles.cache_clear()
    templates_of(gpu_at(0)).clear()

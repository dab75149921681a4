"""Memory on the GPU that a kernel has not written."""

import numpy as np
import pytest
from op_table import checks
from skipped_ids import check_padding_row_is_skipped

import hotgrad as hg


def test_the_pool_poisons_a_buffer_each_time_that_it_hands_it_out():
    from hotgrad.kernels.arrays.planning import planned
    from hotgrad.kernels.cuda.runtime.gpu import gpu_at

    for _ in range(2):
        assert hg.zeros(50, device="cuda").numpy().sum() == 0  # and its buffer goes back
        with gpu_at(0) as gpu:
            assert np.isnan(gpu.download(planned((50,), np.dtype("float32")))).all()


def test_an_array_on_the_host_has_no_address():
    from hotgrad.kernels.arrays.array import from_numpy
    from hotgrad.kernels.cuda.runtime.gpu import gpu_at

    array = from_numpy(np.ones(3))
    with gpu_at(0) as gpu:
        with pytest.raises(RuntimeError, match="on the host"):
            gpu.address(array)
        assert gpu.download(gpu.resident(array)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("inner", [checks.plain, checks.replayed])
@pytest.mark.parametrize(("width", "order"), [(1, "C"), (3, "C"), (3, "F")])
def test_forward_mode_and_second_order_skip_the_padding_id(width, order, inner):
    on_gpu = checks.on(hg.devices.resolve("cuda"), inner)
    check_padding_row_is_skipped(np.array([1, 0, 2, 0, 4]), width, "float32", order, on_gpu)

"""How a kernel is chosen for a processor, and how it is given its settings."""

import numpy as np
import pytest

from hotgrad.kernels.arrays.array import empty
from hotgrad.kernels.arrays.launch import Kernel, has_feature
from hotgrad.kernels.arrays.planning import Planning
from hotgrad.kernels.targets import TARGETS, allowed, runnable

X86 = [target for target in TARGETS if target.architecture in ("any", "x86_64")]
AVX512, AMX = (target for target in X86 if target.name in ("avx512", "amx"))


@pytest.mark.parametrize(
    ("features", "ceiling", "expected"),
    [
        (AMX.features, "", "avx512 amx_model avx512_bf16 amx"),
        (AMX.features, "amx", "avx512 amx_model avx512_bf16 amx"),
        (AMX.features, "avx512", "avx512 amx_model avx512_bf16"),
        (AVX512.features, "amx", "avx512"),
        (AMX.features, " AVX2 ", "avx2"),
        (AVX512.features, "neon", "avx2"),
        (("avx2",), "", "generic"),
    ],
)
def test_the_choice_of_targets(features, ceiling, expected):
    chosen = allowed(runnable(X86, features.__contains__), ceiling)
    assert [target.name for target in chosen] == expected.split()


def test_a_misspelt_feature_is_not_taken_for_a_missing_one():
    with pytest.raises(ValueError, match="avx513"):
        has_feature("avx513")


def test_settings_arrive_by_name():
    given = {"step": 0.25, "integer_step": -(2**63), "start": 1.5, "integer_start": 7}
    out, count_up = empty((3,), np.float64), Kernel("any_dtype_indexing", "count_up")
    count_up(out, **given)
    assert out.numpy().tolist() == [1.5, 1.75, 2.0]
    with Planning() as launches:
        count_up(out, **given)
    assert vars(launches[0].settings) == given


@pytest.mark.parametrize(
    "given", [{}, {"low": 0}, {"low": 0, "hihg": 1}, {"low": 0, "high": 1, "eps": 2}]
)
def test_a_missing_or_unknown_setting_is_refused(given):
    with pytest.raises(TypeError, match=r"within: the settings are \['high', 'low'\]"):
        Kernel("any_dtype_checks", "within")(empty((0,), np.float64), **given)

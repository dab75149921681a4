"""What can be checked of the GPU's code on any machine."""

import ctypes
import os
import re
import subprocess
import sys
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

import pytest

needs_numba = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda-checks extra")
# Kernels that work in float64 on purpose, for running sums, counts and a step's rates, and those
# in which NVIDIA's sine does, for huge angles.
WIDE_ON_PURPOSE = r"running_sum|count_up|within|optimizer_step"


def toolkit_file(package, name):
    return next(path.locate() for path in files(package) if path.name == name)


def assembled(ptx, architecture, folder):
    (folder / "kernel.ptx").write_text(ptx)
    command = [
        toolkit_file("nvidia-cuda-nvcc", "ptxas"),
        "-v",
        f"-arch={architecture}",
        "kernel.ptx",
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def check_compiles(program, folder):
    from hotgrad.kernels.cuda.runtime import compiler

    ptx = compiler.compile_ptx(program, (8, 0))
    assert ".target sm_80" in ptx
    declared = re.findall(r"\.param \.[usfb](\d+)", ptx.partition(".entry")[2].partition("{")[0])
    counted = re.findall(r"(\d*)(\w)", program.packing.format)
    packed = [
        "32" if code == "f" else "64" for count, code in counted for _ in range(int(count or 1))
    ]
    assert declared == packed, program.name
    # NVIDIA's sine and cosine reduce a huge angle on the stack, in float64, by a table of 2 / pi.
    has_sine = "__cudart_i2opi" in ptx
    if not ("float64" in program.name or has_sine or re.match(WIDE_ON_PURPOSE, program.name)):
        assert ".f64" not in ptx, program.name
    for architecture in ("sm_80", "sm_90"):
        report = assembled(ptx, architecture, folder)
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, program.name
        if not has_sine:
            assert set(re.findall(r"(\d+) bytes stack", report)) == {"0"}, program.name
    return ptx


@needs_numba
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("group", ["formulas_in", "other_kernels", "tiled_kernels"])
def test_float_kernels_assemble_without_spills_or_stray_float64(group, dtype, tmp_path):
    import programs

    for program in getattr(programs, group)(dtype):
        check_compiles(program, tmp_path)


@needs_numba
def test_convolution_and_attention_assemble_in_bfloat16(tmp_path):
    import programs

    for program in programs.convolution_and_attention_in_bfloat16():
        check_compiles(program, tmp_path)


@needs_numba
def test_products_and_losses_assemble_in_bfloat16_with_wide_accesses(tmp_path):
    import programs

    for program in programs.products_and_losses_in_bfloat16():
        ptx = check_compiles(program, tmp_path)
        assert "st.global.v4" in ptx, program.name
        assert "tiled" in program.name or re.search(r"ld.global.v4.[ub]32", ptx), program.name


@needs_numba
def test_integer_kernels_assemble_without_spills_or_stray_float64(tmp_path):
    import programs

    for program in programs.whole_number_kernels():
        check_compiles(program, tmp_path)


@needs_numba
@pytest.mark.parametrize("by_keys", [False, True])
def test_two_blocks_of_attention_s_gradient_fit_a_newer_gpu_without_spills(by_keys, tmp_path):
    from hotgrad.kernels.cuda.kernels.attention.gradient import attend_grad
    from hotgrad.kernels.cuda.kernels.attention.parts import tiling_for
    from hotgrad.kernels.cuda.runtime import compiler

    program = attend_grad(tiling_for("float32"), by_keys, False, 2)
    report = assembled(compiler.compile_ptx(program, (9, 0)), "sm_90", tmp_path)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


@needs_numba
def test_every_kernel_is_listed():
    import programs

    from hotgrad.kernels.cuda import language

    listed = [*programs.other_kernels("float32"), *programs.tiled_kernels("float32")]
    listed += programs.whole_number_kernels()
    sources = "".join(path.read_text() for path in Path(language.__file__).parent.rglob("*.py"))
    defined = re.findall(r"@specialised\ndef (\w+)", sources)
    assert {program.name.partition("(")[0] for program in listed} == set(defined)


@needs_numba
def test_the_hot_kernels_use_wide_accesses_shuffles_and_fused_arithmetic():
    import programs

    from hotgrad.kernels.cuda.common import tiles
    from hotgrad.kernels.cuda.kernels import pooling, products, softmax
    from hotgrad.kernels.cuda.kernels.channels import normalizing
    from hotgrad.kernels.cuda.runtime import compiler

    tiling = tiles.tilings("float32")[0]
    for program, instructions in [
        (programs.formula("multiply", "float32", 2, 4), "ld.global.v4 st.global.v4"),
        (softmax.softmax("classes", "float32", "int64", False, 4, False), "shfl.sync ld.global.v4"),
        (products.tiled_product(tiling, True, False), "ld.global.v4 ld.shared.v4 fma.rn.f32"),
        (normalizing.channel_mix("float32", 4, False, None, False), "ld.global.v4 st.global.v4"),
        (pooling.windowed("filtered", True, "float32", 4), "ld.global.v4 st.global.v4"),
        *[(each, "ld.global.v4.u32") for each in programs.rows_in_bfloat16()],
    ]:
        ptx = compiler.compile_ptx(program, (9, 0))
        assert [each for each in instructions.split() if each not in ptx] == []


@needs_numba
def test_compiled_kernels_are_kept_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    from hotgrad.kernels.cuda.kernels import indexing
    from hotgrad.kernels.cuda.runtime import compiler

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler._cache_folder.cache_clear()
    entry = compiler.entry_name(ptx := compiler.cached_ptx(indexing.first_places(True), (9, 0)))
    assert "first_places" in entry
    monkeypatch.setattr(compiler, "compile_ptx", lambda *_: "made again")
    assert compiler.cached_ptx(indexing.first_places(True), (9, 0)) == ptx
    (kept,) = tmp_path.glob("hotgrad/*/*")
    kept.write_text(kept.read_text()[:-100])
    assert compiler.cached_ptx(indexing.first_places(True), (9, 0)) == "made again"


@needs_numba
def test_another_version_of_the_compiler_keeps_its_kernels_apart(monkeypatch):
    import numba_cuda
    from numba.cuda.cudadrv import nvvm

    from hotgrad.kernels.cuda.runtime import compiler

    folders = [compiler._cache_folder.__wrapped__()]
    monkeypatch.setattr(numba_cuda, "__version__", "0.0")
    folders.append(compiler._cache_folder.__wrapped__())
    monkeypatch.setattr(nvvm.NVVM, "get_version", lambda _: (1, 1))
    assert len({*folders, compiler._cache_folder.__wrapped__()}) == 3


@needs_numba
def test_the_driver_s_prototypes_and_constants_are_those_of_its_header(tmp_path):
    from hotgrad.kernels.cuda.runtime import driver

    header = toolkit_file("nvidia-cuda-runtime", "cuda.h")
    checks = [f'_Static_assert((long)CU_{k} == {v}, "{k}");' for k, v in driver.CONSTANTS.items()]
    checks.append(f'_Static_assert(CUDA_ERROR_OUT_OF_MEMORY == {driver.OUT_OF_MEMORY}, "");')
    text = subprocess.check_output(["cc", "-E", header], text=True)
    for name, types in driver.PROTOTYPES.items():
        parameters = re.search(rf"CUresult\s+{name}\s*\(([^)]*)\)", text)[1].split(",")
        for number, (parameter, kind) in enumerate(zip(parameters, types, strict=True)):
            declared = re.sub(r"\w+\s*$", "", parameter)
            checks.append(
                f'_Static_assert(sizeof({declared}) == {ctypes.sizeof(kind)}, "{name} {number}");'
            )
    (tmp_path / "checks.c").write_text("\n".join([f'#include "{header}"', *checks]))
    compiled = subprocess.run(["cc", "-fsyntax-only", tmp_path / "checks.c"], capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


NO_GPU = """
import ctypes, types
from hotgrad.kernels.cuda.runtime import driver
library = types.SimpleNamespace(cuInit=lambda flags: 100, cuGetErrorName=lambda *_: 1)
opener = type("CDLL", (), {"__new__": lambda *_: library})
driver.ctypes = types.SimpleNamespace(CDLL=opener, addressof=id)
"""
NO_DRIVER = """
from hotgrad.kernels.cuda.runtime import driver
driver.LIBRARY = "libcuda-absent.so"
"""


@pytest.mark.parametrize(
    ("setup", "says"),
    [
        ("import sys; sys.modules['numba'] = None", r"needs Numba.*pip install 'hotgrad\[cuda\]'"),
        pytest.param(NO_DRIVER, "needs NVIDIA's driver.*Install", marks=needs_numba),
        pytest.param(NO_GPU, "needs a GPU.*nvidia-smi", marks=needs_numba),
    ],
    ids=["Numba", "driver", "GPU"],
)
def test_asking_for_cuda_says_what_is_missing(setup, says):
    script = f"{setup}\nimport hotgrad\nhotgrad.nn.Linear(1, 1).to('cuda')"
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=variables
    )
    assert re.match(f"RuntimeError: 'cuda' {says}", run.stderr.splitlines()[-1])


WITHOUT_ROW_STACK = """
import numpy as np
import numba.np.arrayobj  # goes by NumPy's version, so it must not see the name missing
vars(np).pop("row_stack", None)
np.__all__ = [name for name in np.__all__ if name != "row_stack"]
from hotgrad.kernels.cuda.language import Program
from hotgrad.kernels.cuda.runtime.compiler import compile_ptx
def fill(out):
    out[0] = 1
print(".entry" in compile_ptx(Program(fill, "*int64"), (8, 0)), hasattr(np, "row_stack"))
"""


@needs_numba
def test_compiling_leaves_no_name_in_numpy():
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_ROW_STACK], env=variables)
    assert said.split() == [b"True", b"False"]


@needs_numba
def test_under_the_simulator():
    command = [sys.executable, "-m", "pytest", "-q", "--cuda=simulator", "-m", "not slow"]
    root = Path(__file__).parents[2]
    run = subprocess.run([*command, "--no-skips"], cwd=root, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]


@needs_numba
def test_the_kernels_of_images_read_bfloat16_sixteen_bytes_at_a_time():
    import programs

    from hotgrad.kernels.cuda.runtime import compiler

    for program in programs.image_kernels("float32"):
        if "*bfloat16" in program.parameters:
            assert "ld.global.v4.u32" in compiler.compile_ptx(program, (9, 0)), program.name

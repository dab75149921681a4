"""AMX's software model against what the hardware recorded, and what both must refuse."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.kernels.arrays.launch import load_family
from hotgrad.kernels.launchers import microkernels

NAMES = [name for name in microkernels.available() if name.startswith("amx")]
each_build = pytest.mark.parametrize("name", NAMES)


@each_build
def test_every_recorded_sum(name):
    """Each record is four tiles from a Sapphire Rapids Xeon: sums, a, b, and the sums after."""
    records = np.fromfile(Path(__file__).with_name("amx_recorded.bin"), np.float32)
    records = records.reshape(24, 4, 256)
    for before, a, b, _ in records:
        microkernels.load(name).module.run_instruction(*(x.ctypes.data for x in (before, a, b)))
    found, expected = records[:, 0], records[:, 3]
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    np.testing.assert_array_equal(*(x[~np.isnan(x)].view(np.uint32) for x in (found, expected)))


# `guarded` gives an array that ends where a page that cannot be read begins.
PRELUDE = """
import ctypes, mmap, resource, sys
import numpy as np, hotgrad as hg
from ml_dtypes import bfloat16
from hotgrad.kernels.launchers import microkernels
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kernel = microkernels.load(sys.argv[1])

def guarded(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + room), 1, 0)
    array = memory[room - size : room].view(dtype).reshape(shape)
    array[...] = 1
    return array

tile = (kept := guarded(256, np.float32)).ctypes.data
"""


def status_of(name, program):
    return subprocess.run([sys.executable, "-c", PRELUDE + program, name]).returncode


@each_build
@pytest.mark.linux
@pytest.mark.unsanitized
def test_misuse_is_fatal(name):
    assert status_of(name, "kernel.module.run_instruction(tile, tile, tile)") == 0
    unconfigured = status_of(name, "kernel.module.run_instruction(tile, tile, tile, False)")
    assert -unconfigured in (signal.SIGILL, signal.SIGTRAP)
    past_the_end = status_of(name, "kernel.module.run_instruction(tile, tile + 4, tile)")
    assert -past_the_end == signal.SIGSEGV


@each_build
@pytest.mark.linux
def test_no_operand_is_read_past_its_end(name):
    program = """
microkernels.force(kernel)
for rows, depth, columns in [(16, 32, 16), (33, 64, 17), (48, 33, 50), (31, 96, 32), (80, 544, 1)]:
    for dtype in (np.float32, bfloat16):
        a, b = guarded((rows, depth), dtype), guarded((depth, columns), dtype)
        for x, y in [(a, b), (b.T, a.T)]:
            with hg.autocast():
                assert ((hg.asarray(x) @ hg.asarray(y)).numpy() == depth).all()
"""
    assert status_of(name, program) == 0


@pytest.mark.hardware
@pytest.mark.skipif(hg.get_config()["isa"] != "avx512", reason="needs the AVX-512 build")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
@pytest.mark.unsanitized  # which adds instructions
def test_the_inner_loop_is_four_loads_and_four_products():
    (built,) = Path(load_family("any_dtype_amx").__file__).parent.glob("_any_dtype_amx_amx.*")
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", built], text=True)
    # From a load of the first register to the next jump.
    loops = re.findall(r"tileloadd [^\n]*%tmm4\n.*?\tj\w+", listing, re.DOTALL)
    bodies = [re.findall(r"(?:^|:\t)(\w+)", loop) for loop in loops]
    tiles = ["tileloadd"] * 2 + ["tileloaddt1"] * 2 + ["tdpbf16ps"] * 4
    whole = [x for x in bodies if [name for name in x if name[0] == "t"] == tiles]
    assert min(map(len, whole)) <= len(tiles) + 8  # the rest move pointers


def test_the_configuration_says_what_autocast_would_use(capsys):
    hg.show_config()
    best = microkernels.rounding()
    assert f"autocast: {best.name if best else 'nothing, since '}" in capsys.readouterr().out

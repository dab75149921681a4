"""`pytest --cuda=compiled`: the LLVM code that Numba makes for a GPU, run on the CPU.

The simulator runs a kernel's source as Python, so it cannot see how Numba types it or what the
intrinsics emit. This does, with a real GPU's block sizes, and is fast enough for full sizes.
"""

import ctypes
import ctypes.util
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from llvmlite import binding
from numba.cuda.cudadrv import nvvm

from hotgrad.kernels.cuda.runtime import compiler, driver
from hotgrad.kernels.cuda.simulator import driver as _simulated_driver

STAND_INS = """
declare i32 @host_shuffle(i32, i32)
define internal {i32, i1} @shuffled(i32 %mask, i32 %mode, i32 %value, i32 %lane, i32 %clamp) {
  %other = call i32 @host_shuffle(i32 %value, i32 %lane)
  %pair = insertvalue {i32, i1} {i32 0, i1 true}, i32 %other, 0
  ret {i32, i1} %pair
}
define internal i32 @rounded_bits(float %value) {
  %bits = bitcast float %value to i32
  %upper = lshr i32 %bits, 16
  %odd = and i32 %upper, 1
  %bias = add i32 %odd, 32767
  %sum = add i32 %bits, %bias
  %nearest = lshr i32 %sum, 16
  %is_nan = fcmp uno float %value, 0.0
  %result = select i1 %is_nan, i32 32767, i32 %nearest
  ret i32 %result
}
define internal i32 @rounded_pair(float %high, float %low) {
  %first = call i32 @rounded_bits(float %high)
  %second = call i32 @rounded_bits(float %low)
  %upper = shl i32 %first, 16
  %pair = or i32 %upper, %second
  ret i32 %pair
}
""" + "".join(
    f"""
define internal {real} @added_{real}(i64 %address, {real} %value) {{
  %place = inttoptr i64 %address to ptr
  %old = atomicrmw fadd ptr %place, {real} %value monotonic
  ret {real} %old
}}"""
    for real in ("float", "double")
)
REWRITES = {
    r'^(target |!nvvm|!\d+ = !\{ void|@"llvm.used"|declare .*shfl).*': "",
    r" addrspace\(3\)": "",
    r'^(@"launch_shared") = .*': r'@"launch_shared" = external global i8',
    "addrspacecast": "bitcast",
    r'"llvm.nvvm.read.ptx.sreg.(\w+)\.x"': r"host_\1",
    r'"llvm.nvvm.read.ptx.sreg.(\w+)\.(\w)"': r"unused_\1_\2",
    r'"llvm.nvvm.barrier0"': "host_barrier",
    r'"llvm.nvvm.membar.gl"': "host_nothing",
    r'"llvm.nvvm.shfl.sync.i32"': "shuffled",
    r'call (\w+) asm sideeffect "atom.add[^(]*': r"call \1 @added_\1",
    r'call (\w+) asm\s+"add.rn[^(]*\(\w+ ([^,]*), \w+ ([^)]*)\)': r"fadd \1 \2, \3",
    r'asm\s+"cvt.rn.bf16x2[^(]*': "@rounded_pair",
    r'call void asm sideeffect "prefetch.*': "",
    r'"__nv_(\w+)"': r"\1",
}


@functools.cache
def _threads():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("host_threads.c")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", f"{folder}/t.so", source], check=True
        )
        binding.load_library_permanently(f"{folder}/t.so")
        binding.load_library_permanently(ctypes.util.find_library("m"))
        return ctypes.CDLL(f"{folder}/t.so")


def _llvm_modules(program):
    """The kernel's module, and then those of the device functions that it calls."""
    with mock.patch.object(nvvm, "compile_ir", wraps=nvvm.compile_ir) as spy:
        compiler.compile_ptx(program, (9, 0))
    return [_for_the_host(code) for code in spy.call_args.args[0]]


def _for_the_host(code):
    for pattern, replacement in REWRITES.items():
        code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
    return re.sub(r"call i32 @unused_\w+\(\)", "add i32 0, 0", code)


def _entry(code):
    """Unpacks the parameters, each at its natural alignment, as a GPU does."""
    name, parameters = re.search(r'define void (@"[^"]+")\((.*)\)', code).groups()
    kinds = [parameter.split()[0] for parameter in parameters.split(", ")]
    packed = f"{{{', '.join(kinds)}}}"
    lines = [f"%p{at} = extractvalue {packed} %all, {at}" for at in range(len(kinds))]
    passed = ", ".join(f"{kind} %p{at}" for at, kind in enumerate(kinds))
    body = [f"%all = load {packed}, ptr %given", *lines, f"call void {name}({passed})", "ret void"]
    return "\n".join(["\ndefine void @entry(ptr %given) {", *body, "}"])


def _poison_shared(code):
    """Runs before each block, which would otherwise find the last one's values in shared memory."""
    fills = [
        f"call void @llvm.memset.p0.i64(ptr {name}, i8 -1, "
        f"i64 ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64), i1 false)"
        for name, kind in re.findall(r'^(@"shared\d+") = .*global (\[.*\])', code, re.MULTILINE)
    ]
    assert len(fills) == len(set(re.findall(r'@"shared\d+"', code)))
    return "\n".join(["\ndefine void @poison_shared() {", *fills, "ret void", "}"])


@functools.cache
def _compiled(program):
    _threads()
    code, *called = _llvm_modules(program)
    module = binding.parse_assembly(code + STAND_INS + _entry(code) + _poison_shared(code))
    for other in called:
        module.link_in(binding.parse_assembly(other + STAND_INS))
    waits = any("@host_barrier" in each or "@shuffled" in each for each in (code, *called))
    machine = binding.Target.from_default_triple().create_target_machine()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    module.data_layout = str(machine.target_data)
    passes.getModulePassManager().run(module, passes)
    # With one unknown name, the engine would link none, and the kernel would crash.
    wanted = [f.name for f in module.functions if f.is_declaration and "llvm." not in f.name]
    assert not [name for name in wanted if not binding.address_of_symbol(name)]
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, waits


class HostDriver(_simulated_driver.SimulatedDriver):
    capacity = 1 << 31
    attributes = {16: 4, 75: 9, 76: 0, 97: 227 << 10}  # noqa: RUF012

    def cuModuleLoadData(self, module, image):
        super().cuModuleLoadData(module, image.split()[0])

    def run_kernel(self, program, grid, count, room, packed):
        engine, waits = _compiled(program)
        entry, poison_shared = (
            ctypes.c_void_p(engine.get_function_address(name))
            for name in ("entry", "poison_shared")
        )
        stuck = _threads().launch(entry, poison_shared, packed, grid, count, room, waits)
        assert not stuck, f"threads of {program.name} wait for others that never come"


def install():
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    library = HostDriver()
    driver.load = functools.cache(lambda: driver.Driver(library))
    compiler.cached_ptx = lambda program, _: f"{library.image_of(program).decode()} .entry kernel"

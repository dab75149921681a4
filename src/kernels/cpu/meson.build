# Each .pyx here is a family of kernels: written once, and compiled for each instruction set, for
# float32 and for float64. A family named plain_* serves every dtype, and is compiled once for each set.
instruction_sets = {'generic': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-mavx2', '-mfma'],
    'avx512': [
      '-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl', '-mfma', '-mprefer-vector-width=512',
    ],
  }
elif host_machine.cpu_family() == 'aarch64'
  instruction_sets += {'neon': []}
endif

# Little optimised, since they only run tests, and take far longer to compile otherwise.
emulating = get_option('emulate_avx512')
if emulating
  instruction_sets = {
    'avx512': ['-DHG_EMULATED', '-march=native', '-mno-avx512f', '-Wno-psabi', '-O1'],
  }
endif

# Tiles stay in registers only if their loops are unrolled whole.
shared_flags = ['-fno-trapping-math'] + meson.get_compiler('c').get_supported_arguments(
  '--param=max-completely-peeled-insns=4000', '-fno-tree-loop-distribute-patterns',
)

# Polynomials are long chains of dependent operations, which run faster side by side.
interleaved = ['attention', 'functions', 'softmax']
interleaving = meson.get_compiler('c').get_supported_arguments(
  '-fschedule-insns', '-fsched-pressure',
)

# Integer ops wrap around, and so does arithmetic on the bits of a NaN.
wrapping = interleaved + ['plain_formulas', 'plain_indexing', 'plain_reductions', 'random']

wanted = get_option('targets')
if wanted == ['native']
  # The widest set that this machine runs, which is all that a build for its own use needs.
  wanted = [instruction_sets.keys().contains('neon') ? 'neon' : 'generic']
  foreach isa, feature : {'avx2': 'fma', 'avx512': 'avx512vl'}
    probe = f'int main(void) { return !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("@feature@"); }'
    if isa in instruction_sets and meson.get_compiler('c').run(probe).returncode() == 0
      wanted = [isa]
    endif
  endforeach
endif
built = []
foreach isa, _ : instruction_sets
  if wanted == [] or isa in wanted
    built += isa
  endif
endforeach

# Cython translates a family once. The C compiler then makes a module of it for each target, and a
# macro gives each module's entry point the name of its file.
kernel_modules = []
foreach family : families
  translated = custom_target(
    input: family + '.pyx',
    output: family + '.c',
    depfile: family + '.c.dep',
    depends: family in ['formulas', 'functions'] ? [generated_formulas] : [],
    command: [
      cython, '-3', '--fast-fail', '--depfile', cython_flags, '-I', generated_folder,
      '--module-name', 'hotgrad.kernels.cpu._' + family, '@INPUT@', '-o', '@OUTPUT@',
    ],
  )
  foreach isa : built
    foreach suffix, bits : family.startswith('plain_') ? {'': 32} : {'_f32': 32, '_f64': 64}
      name = f'_@family@_@isa@@suffix@'
      kernel_modules += py.extension_module(
        name,
        translated,
        c_args: instruction_sets[isa] + shared_flags
          + (family in interleaved and not emulating ? interleaving : [])
          + (family in wrapping ? ['-fwrapv'] : [])
          + ['-DHG_' + isa.to_upper(), f'-DHG_BITS=@bits@', f'-DPyInit__@family@=PyInit_@name@'],
        subdir: 'hotgrad/kernels/cpu',
        install: not emulating,
      )
    endforeach
  endforeach
endforeach

launch_flags = ['-DHG_BUILT_TARGETS="@0@"'.format(' '.join(built))]
if emulating
  launch_flags += '-DHG_EMULATED'
endif

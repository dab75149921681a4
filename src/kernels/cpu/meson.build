# Each .pyx below this folder is a family of kernels: written once, and compiled for each target of
# targets.py and each float type. A family named any_dtype_* serves every dtype, and is compiled
# once per target. All their modules are installed side by side, so no two may share a name.
targets = {}
table = run_command(tools_python, '-I', files('../targets.py'), check: true)
foreach row : table.stdout().strip().replace('\r', '').split('\n')
  fields = row.split('|')
  # A compiler that is too old for a microkernel builds all the rest.
  if fields[2] in ['any', host_machine.cpu_family()] and (
    fields[5] == '' or meson.get_compiler('c').has_multi_arguments(fields[4].split())
  )
    targets += {
      fields[0]: {
        'isa': fields[1], 'features': fields[3].split(), 'flags': fields[4].split(),
        'microkernel': fields[5],
      },
    }
  endif
endforeach
bits_of = {'any': 32, 'float32': 32, 'float64': 64}
suffix_of = {'any': '', 'float32': '_f32', 'float64': '_f64'}

# Little optimised, since they only run tests, and take far longer to compile otherwise.
emulating = get_option('emulate_avx512')
if emulating
  flags = ['-DHG_EMULATED', '-march=native', '-mno-avx512f', '-Wno-psabi', '-O1']
  targets = {'avx512': targets['avx512'] + {'flags': flags}}
endif

# Tiles stay in registers only if their loops are unrolled whole.
shared_flags = ['-fno-trapping-math'] + meson.get_compiler('c').get_supported_arguments(
  '--param=max-completely-peeled-insns=4000', '-fno-tree-loop-distribute-patterns',
)

# Polynomials are long chains of dependent operations, which run faster side by side.
interleaved = ['attention', 'batch_norm', 'transcendental', 'linear_loss', 'softmax']
interleaving = meson.get_compiler('c').get_supported_arguments(
  '-fschedule-insns', '-fsched-pressure',
)

# These pass small structs around. Loading two fields at once would wait for their separate stores.
driving = ['products', 'fma', 'any_dtype_dot_pairs', 'any_dtype_amx', 'convolution', 'attention', 'recurrent']

# Integer ops wrap around, and so does arithmetic on the bits of a NaN.
wrapping = interleaved + ['any_dtype_formulas', 'any_dtype_indexing', 'any_dtype_reductions', 'random']

# A gather's loop is a few instructions, and takes 1.7 times as long if it spans two cache lines.
aligning = meson.get_compiler('c').get_supported_arguments('-falign-loops=64')

wanted = get_option('targets')
if wanted == ['native']
  # The widest set that this machine runs, which is all that a build for its own use needs.
  foreach _, target : targets
    tests = ['1']
    foreach feature : target['features']
      tests += f'hg_has_feature("@feature@") > 0'
    endforeach
    probe = '#include "cpu_features.h"\nint main(void) { return !(@0@); }'.format(' && '.join(tests))
    if target['features'] == [] or meson.get_compiler('c').run(
      probe, include_directories: include_directories('../system'),
    ).returncode() == 0
      wanted = [target['isa']]
    endif
  endforeach
endif
built = []
foreach target_name, target : targets
  if wanted == [] or target['isa'] in wanted
    built += target_name
  endif
endforeach

# The C compiler makes a module of each family for each target. A macro gives each module's entry
# point the name of its file.
kernel_modules = []
foreach family, source : families
  foreach target_name : built
    target = targets[target_name]
    if target['microkernel'] not in ['', family]
      continue
    endif
    foreach dtype : family.startswith('any_dtype_') ? ['any'] : ['float32', 'float64']
      isa = target['isa']
      bits = bits_of[dtype]
      name = f'_@family@_@target_name@' + suffix_of[dtype]
      kernel_modules += py.extension_module(
        name,
        translated[source],
        c_args: target['flags'] + shared_flags
          + (family in interleaved and not emulating ? interleaving : [])
          + (family == 'any_dtype_indexing' ? aligning : [])
          + (family in driving ? ['-fno-tree-slp-vectorize'] : [])
          + (family in wrapping ? ['-fwrapv'] : [])
          + (get_option('quick') and dtype == 'float64' ? ['-Og', '-fno-schedule-insns'] : [])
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

project(
  'hotgrad', 'c',
  version: '0.3.0',
  meson_version: '>=1.5',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)
cython = find_program('cython')
# The tools run on the machine that builds, whose Python is the one that has Cython.
tools_python = meson.is_cross_build() ? find_program('python3', native: true) : py

asked = run_command(tools_python, '-c', 'import Cython; print(Cython.__version__)', check: true)
if '3.3.0' in [asked.stdout().strip(), cython.version()]
  error('Cython 3.3.0 makes a hotgrad that cannot be imported. Install another version of Cython.')
endif

if meson.get_compiler('c').get_argument_syntax() != 'gcc'
  error('hotgrad needs gcc or clang, for their vector types. On Windows, use the gcc of MinGW-w64.')
endif

cython_flags = [
  '-3', '--fast-fail',
  '-X', ','.join(
    'boundscheck=' + (get_option('boundscheck') ? 'True' : 'False'),
    'wraparound=False',
    'cdivision=True',
    'initializedcheck=False',
    'auto_pickle=False',
    'freethreading_compatible=True',
  ),
]
# Fusing a multiply and an add is always explicit, so that a vector's body and tail round alike.
add_project_arguments('-ffp-contract=off', '-fno-math-errno', language: 'c')
# A call of an undeclared function would link, and fail only when the module is imported.
add_project_arguments('-Werror=implicit-function-declaration', language: 'c')
# Cython drops `const` from its temporaries, a .pxi has functions that not every user needs, and a
# test for NaN is compiled for integers too.
add_project_arguments(
  meson.get_compiler('c').get_supported_arguments(
    '-Wno-discarded-qualifiers', '-Wno-incompatible-pointer-types-discards-qualifiers',
    '-Wno-unused-function', '-Wno-tautological-compare',
  ),
  language: 'c',
)
# An op's overhead is mostly short calls and short copies, which these make cheaper.
add_project_arguments(
  meson.get_compiler('c').get_supported_arguments('-fno-plt', '-mstringop-strategy=libcall'),
  language: 'c',
)

if host_machine.system() == 'windows'
  # There gcc keeps the stack aligned to 16 bytes only, and yet spills wider vectors with moves that
  # fault unless aligned (its bug 54412). The assembler makes those the unaligned kind.
  if meson.get_compiler('c').get_id() == 'gcc'
    add_project_arguments('-Wa,-muse-unaligned-vector-move', language: 'c')
  endif
  # So that the wheel needs none of the compiler's own libraries.
  add_project_link_arguments('-static', '-Wl,--gc-sections', '-s', language: 'c')
endif

# A cross file names the headers of the other machine's NumPy.
numpy_include = meson.get_external_property('numpy-include-dir', '')
if numpy_include == ''
  asked = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true)
  numpy_include = asked.stdout().strip()
endif
numpy = declare_dependency(
  compile_args: [
    '-I' + numpy_include,
    '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION',
    '-DNPY_TARGET_VERSION=NPY_2_0_API_VERSION',
  ],
)

subdir('src')

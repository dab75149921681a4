project(
  'hotgrad', 'c',
  version: '0.1.0',
  meson_version: '>=1.5',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)
cython = find_program('cython')
# The tools run on the machine that builds, whose Python is the one that has Cython.
tools_python = meson.is_cross_build() ? find_program('python3', native: true) : py

# src/ installs as `hotgrad`, and Cython finds a .pxd by its package path, so link that name.
run_command(
  'ln', '-sfn', meson.project_source_root() / 'src', meson.project_build_root() / 'hotgrad',
  check: true,
)

cython_flags = [
  '-3', '--fast-fail',
  '-I', meson.project_build_root(),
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

numpy = declare_dependency(
  compile_args: [
    '-I' + run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true)
      .stdout().strip(),
    '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION',
    '-DNPY_TARGET_VERSION=NPY_2_0_API_VERSION',
  ],
)

subdir('src')

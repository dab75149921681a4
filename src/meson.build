py.install_sources('__init__.py', 'py.typed', subdir: 'hotgrad')

# Memoryview support code is large, so all modules share one copy.
py.extension_module(
  '_cython_support',
  custom_target(output: '_cython_support.c', command: [
    cython, '-3', '-X', 'freethreading_compatible=True', '--generate-shared', '@OUTPUT@',
  ]),
  override_options: ['optimization=2'],
  subdir: 'hotgrad',
  install: true,
)

# Packages add their Cython modules here, as {'package.module': source}.
modules = {}

subdir('kernels')

foreach name, source : modules
  parts = name.split('.')
  py.extension_module(
    parts[1],
    source,
    cython_args: ['--module-name', 'hotgrad.' + name, '--shared', 'hotgrad._cython_support'],
    c_args: name == 'kernels._launch' ? built_targets : [],
    dependencies: [numpy, dependency('threads')],
    include_directories: 'kernels',
    override_options: ['optimization=2'],
    subdir: 'hotgrad' / parts[0],
    install: true,
  )
endforeach

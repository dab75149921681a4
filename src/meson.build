fs = import('fs')

# Every source under this folder is built or installed, so a new file needs no line here.
list_sources = '''
import pathlib, sys
root = pathlib.Path(sys.argv[1])
for path in sorted(root.rglob("*")):
    if path.suffix in (".py", ".pyi", ".pyx", ".typed"):
        print(path.relative_to(root).as_posix())
'''
sources = run_command(tools_python, '-c', list_sources, meson.current_source_dir(), check: true)

modules = []
families = {}
op_sources = []
foreach source : sources.stdout().split()
  if not source.endswith('.pyx')
    py.install_sources(source, subdir: 'hotgrad' / fs.parent(source))
    if source.startswith('ops/') and source.endswith('.py')
      op_sources += source
    endif
  elif source.startswith('kernels/cpu/')
    families += {fs.stem(source): source}
  else
    modules += source
  endif
endforeach

configure_file(
  input: 'kernels/_version.py.in',
  output: '_version.py',
  configuration: {'version': meson.project_version()},
  install_dir: py.get_install_dir() / 'hotgrad/kernels',
  install_tag: 'python-runtime',
)

# The one .pxd that is public.
py.install_sources('kernels/v1.pxd', subdir: 'hotgrad/kernels')

# Each elementwise function is defined once, in ops/. Its CPU loop and GPU function are made here.
generated_formulas = custom_target(
  input: [
    '../tools/generate_formulas.py', 'kernels/cpu/elementwise/hand_written.pxi',
    'kernels/cpu/simd/vectors.pxd', 'kernels/cpu/simd/vector_math.pxi', op_sources,
  ],
  output: [
    'generated.py', 'generated_vectors.pxi', 'generated_cheap_loops.pxi',
    'generated_costly_loops.pxi',
  ],
  command: [tools_python, '@INPUT@', '@OUTDIR@'],
  install: true,
  install_dir: [py.get_install_dir() / 'hotgrad/kernels/cuda/kernels', false, false, false],
  install_tag: 'python-runtime',
)

# Cython translates each source once, whatever the targets.
pyx_files = modules
foreach _, source : families
  pyx_files += source
endforeach
c_files = []
foreach source : pyx_files
  c_files += fs.replace_suffix(source, '').underscorify() + '.c'
endforeach
if get_option('translated') == ''
  translation = custom_target(
    'translation',
    input: pyx_files,
    output: c_files,
    depfile: 'translation.dep',
    depends: generated_formulas,
    command: [
      tools_python, files('../tools/translate.py'), '--package', meson.current_source_dir(),
      '--sources', '@INPUT@', '--outputs', '@OUTPUT@', '--depfile', '@DEPFILE@',
      '--cython', cython_flags, '-I', meson.current_build_dir(),
    ],
  )
else
  translation = []
  foreach c_file : c_files
    translation += files(get_option('translated') / 'src' / c_file)
  endforeach
endif
translated = {}
foreach place : range(pyx_files.length())
  translated += {pyx_files[place]: translation[place]}
endforeach

subdir('kernels/cpu')

# A quick build optimises only the modules that hold loops, or most of an op's overhead.
hot_modules = [
  'array', 'buffers', 'chains', 'checks', 'context', 'dispatch', 'elementwise', 'guards', 'launch',
  'op', 'promotion', 'sources', 'tape', 'tensor', 'threads',
]
usual_level = get_option('quick') ? 'optimization=0' : 'optimization=2'
hot_level = get_option('quick') ? 'optimization=1' : 'optimization=2'

# Memoryview support code is large, so all modules share one copy.
py.extension_module(
  '_cython_support',
  custom_target(output: '_cython_support.c', command: [
    cython, '-3', '-X', 'freethreading_compatible=True', '--generate-shared', '@OUTPUT@',
  ]),
  override_options: [usual_level],
  subdir: 'hotgrad',
  install: true,
)

# Meson names a target after its file alone, so no two of these may share a name.
foreach source : modules
  module = py.extension_module(
    fs.stem(source),
    translated[source],
    c_args: source == 'kernels/arrays/launch.pyx' ? launch_flags : [],
    dependencies: [numpy, dependency('threads')],
    include_directories: 'kernels/system',
    override_options: [fs.stem(source) in hot_modules ? hot_level : usual_level],
    subdir: 'hotgrad' / fs.parent(source),
    install: true,
  )
  if emulating and source == 'kernels/arrays/launch.pyx'
    alias_target('emulated', module, kernel_modules)
  endif
endforeach

py.install_sources(
  '__init__.py',
  '_config.py',
  '_machine.py',
  subdir: 'hotgrad/kernels',
)

foreach name : [
  '_array',
  '_buffers',
  '_elementwise',
  '_launch',
  '_standalone',
  '_threads',
]
  modules += {'kernels.' + name: files(name + '.pyx')}
  py.install_sources(name + '.pyi', subdir: 'hotgrad/kernels')
endforeach

subdir('cpu')

site_name: hotgrad
site_description: Fast training on a CPU
site_dir: build/site
use_directory_urls: false  # so that the site can be read from disk, with no server
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  navigation_depth: 2
  hljs_languages: [python, bash]
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Inspecting the whole package would import kernels that this processor cannot run.
            allow_inspection: false
            extensions: [docs/public_api.py]
            docstring_style: null
            filters: ["!^_"]
            group_by_category: false
            members_order: alphabetical
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Coming from other libraries: coming-from.md
      - Speeding up a PyTorch loop: pytorch.md
      - Recipes for PyTorch's libraries: pytorch-recipes.md
  - Tensors and derivatives:
      - tensors.md
      - differentiation.md
      - loops.md
      - linalg.md
      - array-api.md
  - Models:
      - training.md
      - tracing.md
      - precision.md
      - decoders.md
      - exporting.md
  - Hardware and speed:
      - kernels.md
      - devices.md
      - gpu.md
      - performance.md
  - Reference:
      - Overview: reference.md
      - reference/hotgrad.md
      - reference/nn.md
      - reference/nn.init.md
      - reference/optim.md
      - reference/random.md
      - reference/linalg.md
      - reference/special.md
      - reference/kernels.md
      - reference/devices.md
      - reference/distributed.md
      - reference/returned.md
  - The project:
      - Changelog: changelog.md
      - architecture.md
      - development.md

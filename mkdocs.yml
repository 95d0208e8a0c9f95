site_name: taskgraph
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/
watch: [README.md, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default font comes from another site
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.integrate]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's rule for anchors, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

nav:
  - Home: index.md
  - Learn:
      - learn/tutorial.md
      - learn/examples.md
      - learn/comparison.md
      - learn/npu-tutorial.md
  - Guides:
      - guides/graphs.md
      - guides/data.md
      - guides/running.md
      - guides/streams.md
      - guides/steps.md
      - guides/devices.md
      - guides/operators.md
      - guides/executors.md
      - guides/processes.md
      - guides/futures.md
      - guides/dask.md
      - guides/profiling.md
      - guides/events.md
      - guides/simulating.md
  - Reference:
      - api.md
      - reference/cli.md
      - reference/graphs.md
      - reference/data.md
      - reference/running.md
      - reference/streams.md
      - reference/futures.md
      - reference/processes.md
      - reference/dask.md
      - reference/steps.md
      - reference/operators.md
      - reference/devices.md
      - reference/placement.md
      - reference/opencl.md
      - reference/simulated-devices.md
      - reference/npu.md
      - reference/executors.md
      - reference/reports.md
      - reference/pictures.md
      - reference/events.md
      - reference/files.md
  - Internals:
      - architecture.md
      - reference/checking-the-core.md
  - Performance: performance.md

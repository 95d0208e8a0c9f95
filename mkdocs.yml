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
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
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
      - learn/comparison.md
      - learn/npu-tutorial.md
  - Guides:
      - guides/graphs.md
      - guides/data.md
      - guides/running.md
      - guides/steps.md
      - guides/devices.md
      - guides/operators.md
      - guides/streams.md
      - guides/processes.md
      - guides/free-threading.md
      - guides/futures.md
      - guides/events.md
      - guides/dask.md
      - guides/executors.md
  - Reference:
      - api.md
      - reference/cli.md
      - reference/monitor.md
      - reference/npu.md
      - reference/fpga.md
      - reference/opencl.md
      - reference/files.md
      - reference/pictures-and-traces.md
      - reference/reports.md
      - reference/planning.md
      - reference/device-memory.md
      - reference/checking-the-core.md
      - architecture.md
  - Performance: performance.md

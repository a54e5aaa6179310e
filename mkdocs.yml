site_name: Stoker
site_description: Keeps machine-learning training fed.
site_dir: build/site
use_directory_urls: false  # so that the built pages also open from the disk
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network; Pygments colours the code instead

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}  # docstrings describe related arguments together
            filters: ["!^_"]
            heading_level: 3
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Stoker: index.md
  - Start:
      - start/install.md
      - start/walkthrough.md
      - start/migrating.md
  - Guides:
      - guides/profiling.md
      - guides/tuning.md
      - guides/dataloader.md
      - guides/own-dataset.md
      - guides/frameworks.md
      - guides/loading.md
      - guides/sources.md
      - guides/tables.md
      - guides/records.md
      - guides/text.md
      - guides/tokens.md
      - guides/storage.md
      - guides/inspecting.md
      - guides/augmenting.md
      - guides/targets.md
      - guides/jpeg.md
      - guides/workers.md
      - guides/bench.md
      - guides/training.md
      - guides/trainer.md
      - guides/distributed.md
      - guides/sagemaker.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/findings.md
      - reference/profiler.md
      - reference/determinism.md
      - reference/vision.md
      - reference/layouts.md
      - reference/annotations.md
      - reference/shards.md
      - reference/public-datasets.md
      - reference/limits.md
      - stored-formats.md
      - benchmarks.md
  - Internals:
      - internals/architecture.md
      - internals/contributing.md

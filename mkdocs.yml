site_name: tfsvi
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
            filters: ["!^_", "^__call__$"]
nav:
  - Start: [Overview: index.md, tutorial.md]
  - Guide: [networks.md, targets.md, training.md, prediction.md, deciding.md, refining.md, tables.md, export.md, deploying.md, online.md]
  - Look up: [glossary.md, reference.md, privacy.md, extending.md]
  - Background: [method.md, architecture.md]
  - Benchmarks: [how-right.md, how-fast.md, how-small.md]
exclude_docs: "*.py"

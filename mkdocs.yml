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
  - index.md
  - Guide: [training.md, targets.md, prediction.md, refining.md, trust.md, tables.md, existing-networks.md, distributed.md, extending.md]
  - Shipping: [export.md, privacy.md, serving.md, devices.md, microcontrollers.md]
  - reference.md
  - Background: [method.md, architecture.md]
  - Benchmarks: [scoreboard.md, benchmarks-accuracy.md, benchmarks-refining.md, benchmarks-targets.md, benchmarks.md, benchmarks-export.md]

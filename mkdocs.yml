site_name: optax_ema_ext
site_description: Weight averaging for JAX
use_directory_urls: false # So that the site also opens from disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/build_site.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_"]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - installing.md
  - Average while training:
      - guide.md
      - field.md
      - nnx.md
      - saving.md
      - recipes.md
      - sharding.md
      - porting.md
      - any-window.md
  - Label a model:
      - labels.md
  - Average checkpoints:
      - finished.md
      - search.md
      - follow.md
      - trainers.md
      - large.md
  - Evidence:
      - evidence.md
      - precision.md
      - performance.md
  - Notebooks:
      - colabs/1_quick_start.md
      - colabs/2_parameter_groups.md
      - colabs/3_posthoc_averaging.md
      - colabs/4_many_devices.md
      - colabs/5_existing_checkpoints.md
  - Reference:
      - terms.md
      - command.md
      - formats.md
      - stored.md
      - api.md
      - CHANGELOG.md
      - contributing.md

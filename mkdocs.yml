site_name: jaxinit
site_description: Weight initializers for JAX and Flax
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions: [admonition, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: alphabetical
            separate_signature: true
            show_source: false
            show_submodules: false
nav:
  - index.md
  - initializers.md
  - schemes.md
  - recipes.md
  - layers.md
  - models.md
  - diagnostics.md
  - porting.md
  - reference.md
  - benchmarks.md
  - architecture.md

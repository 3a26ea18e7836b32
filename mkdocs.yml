site_name: kerasrl
site_description: Reinforcement learning that feels like Keras
strict: true
hooks: [docs/outside_pages.py]
exclude_docs: |
  outside_pages.py
  __pycache__/
not_in_nav: examples/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  palette: {primary: red}
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            # `actor` and `critic` reach a base class through **kwargs.
            docstring_options: {warn_unknown_params: false}
            docstring_section_style: list
nav:
  - Start: [index.md, tutorial.md, quickstart.md, agents.md, environments.md, logged-decisions.md, experiments.md]
  - Guides: [logs.md, callbacks.md, networks.md, harder.md, players.md, compiled.md, own-data.md, new-algorithm.md]
  - Shipping and scaling: [saving.md, serving.md, scaling.md, cluster.md]
  - Help: [troubleshooting.md, migration.md, platforms.md]
  - Reference: [api.md, scores.md, speed.md, architecture.md, changelog.md, contributing.md]

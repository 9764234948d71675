# `mkdocs build` writes the manual to build/site, and `mkdocs serve` shows it as you edit.
site_name: minnet
site_dir: build/site
strict: true
hooks: [docs/site/hooks.py]  # gathers the pages, runs the lessons and lists them all
watch: [README.md, CONTRIBUTING.md, examples]
plugins: [search]
validation:
  anchors: warn
  unrecognized_links: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

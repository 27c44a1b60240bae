site_name: open_clap
theme: readthedocs
strict: true
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: "*.py\n__pycache__/"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/**

nav:
  - index.md
  - Guides:
      - guides/fine-tune.md
      - guides/cluster.md
      - guides/evaluate.md
      - guides/clean.md
      - guides/find-sounds.md
      - guides/distill.md
      - guides/languages.md
      - guides/extend.md
      - guides/faster.md
      - guides/from-laion.md
  - Reference:
      - commands.md
      - data.md
      - training.md
      - models.md
      - library.md
      - evaluation.md
      - scoring.md
      - detection.md
      - python.md
      - clusters.md
      - speed.md
      - laion.md
      - flags.md
      - api.md
      - formats.md
      - limits.md
      - troubleshooting.md
  - The project:
      - performance.md
      - architecture.md

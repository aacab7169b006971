site_name: scalerfm
use_directory_urls: false # so that the site opens from a folder

theme:
  variant: classic
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - index.md
  - tutorial.md
  - large-data.md
  - How to:
      - Get your table in: guide.md
      - Forecast a time series: time-series.md
      - Follow drift, and backtest: drift.md
      - Classify: classes.md
      - Model counts and costs: counts.md
      - Use embeddings, several outputs or error bars: targets.md
      - Explain a prediction: explaining.md
      - Draw scenarios: draws.md
      - Add predictions up: totals.md
      - Optimise: optimising.md
      - Share a model without its rows: without-rows.md
      - Serve a model: serving.md
      - Read files, buckets and lakes: files.md
      - Use a GPU: gpus.md
      - Go beyond memory, or use a cluster: scaling.md
      - Troubleshoot: troubleshooting.md
  - Background:
      - uncertainty.md
      - method.md
      - solvers.md
      - benchmarks.md
      - comparisons.md
  - Look up:
      - reference.md
      - api.md
      - glossary.md

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., solvers, distributed]
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

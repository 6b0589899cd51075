site_name: zero-ckpt
# `make docs` gathers the pages there in the repository's layout, so that their links work in both places.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation: {anchors: warn, omitted_files: warn, absolute_links: warn, unrecognized_links: warn}

theme: readthedocs
markdown_extensions:
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            extensions: [griffe_public_redundant_aliases]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/troubleshooting.md
  - Checkpoints:
      - docs/checkpointer.md
      - docs/runs.md
      - docs/changes.md
      - docs/engines.md
      - docs/compression.md
      - docs/configuration.md
      - docs/values.md
      - docs/modules.md
      - docs/ranks.md
      - docs/reliability.md
  - Clusters and storage:
      - docs/multi-node.md
      - docs/replicas.md
      - docs/storage.md
      - plugins/zero-ckpt-nebula/README.md
      - plugins/zero-ckpt-datastates/README.md
  - Other libraries:
      - docs/dcp.md
      - docs/hosts.md
      - docs/migrating.md
      - docs/exporting.md
  - ZeRO:
      - docs/zero.md
      - docs/data.md
      - docs/hybrid.md
      - docs/zero-options.md
  - Reference:
      - docs/cli.md
      - engines: docs/api/engines.md
      - zero_core: docs/api/zero_core.md
      - engines.hosts: docs/api/hosts.md
      - engines.convert: docs/api/convert.md
      - engines.sdk: docs/api/sdk.md
      - docs/benchmarks.md
      - docs/versions.md
  - Contributing:
      - docs/writing-an-engine.md
      - docs/format.md
      - docs/architecture.md
      - docs/gpu.md

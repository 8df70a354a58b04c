site_name: evenmoe
site_description: The Mixture-of-Experts layer for PyTorch and C++
site_dir: build/site
use_directory_urls: false # So that the pages open from disk.

theme:
  name: readthedocs
  highlightjs: false # It would come from the network. Pygments highlights during the build.
  navigation_depth: 2
extra_css: [style.css]

nav:
  - Start:
      - index.md
      - installation.md
  - Guides:
      - transformers.md
      - distributed.md
      - quantization.md
      - lora.md
      - fp8.md
      - cpp.md
  - Hosts:
      - vllm.md
      - sglang.md
      - torchtitan.md
      - megatron.md
  - Topics:
      - layer.md
      - expert-parallel.md
      - formats.md
      - checkpoints.md
      - building-blocks.md
      - collectives.md
      - migration.md
      - planning.md
      - benchmark.md
      - performance.md
  - Reference:
      - reference/evenmoe.md
      - reference/hf.md
      - reference/torchtitan.md
      - reference/megatron.md
      - reference/ops.md
      - reference/ep.md
      - reference/moonep.md
      - reference/comm.md
      - command-line.md
      - limits.md
      - compatibility.md
      - glossary.md
  - Development:
      - architecture.md
      - testing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # Reads the source, so the manual needs no build.
            filters: ["!^_", "^__getitem__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }

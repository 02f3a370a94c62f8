site_name: torchweld
site_description: Fused GPU kernels for training in PyTorch
strict: true
exclude_docs: "*.py*"
use_directory_urls: false  # So that site/ can be read with no server.

nav:
  - Start: index.md
  - Which options to use: options.md
  - Accelerate: accelerate.md
  - Fine-tuning: fine-tuning.md
  - LoRA: lora.md
  - The fused loss: fused-loss.md
  - Training in FP8: fp8.md
  - Capturing a step: captured-step.md
  - Optimizers: optimizers.md
  - Ops:
      - Ops and layers: ops.md
      - Mixtures of experts: experts.md
      - Vision and speech: vision-speech.md
      - Recommendation: recommendation.md
      - 2:4 sparsity: sparsity.md
      - Block-sparse: blocksparse.md
  - Distributed: distributed.md
  - Tracing and export: export.md
  - Profiler: profiler.md
  - The command: command.md
  - Migration:
      - Apex, DeepSpeed and DLRM: migration.md
      - import apex: apex.md
      - From blocksparse: from-blocksparse.md
  - Tested architectures: architectures.md
  - Benchmarks: benchmarks.md
  - Limits: limits.md
  - Architecture: architecture.md
  - API reference:
      - torchweld: api/torchweld.md
      - functional: api/functional.md
      - nn: api/nn.md
      - optim: api/optim.md
      - optim.multi_tensor: api/multi_tensor.md
      - distributed: api/distributed.md
      - sparsity: api/sparsity.md
      - blocksparse: api/blocksparse.md
      - compat.deepspeed: api/compat-deepspeed.md
      - compat.dlrm: api/compat-dlrm.md
      - compat.blocksparse: api/compat-blocksparse.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 1
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            inherited_members: true
            filters: ["!^_", "!^extra_repr$", "^__call__$"]
            extensions: [docs/api/attributes.py, unpack_typeddict]
            show_attribute_values: false
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            docstring_section_style: list
            docstring_options:
              # A docstring names only what torch's twin lacks, and a class's also covers the options that it passes on.
              warn_missing_types: false
              warn_unknown_params: false

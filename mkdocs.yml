# Zensical reads this file.
site_name: dbnpipe
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from disk
exclude_docs: "*.py*"
validation: { anchors: warn }
theme: { font: false, features: [content.code.copy, navigation.sections] }
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
  - offline_markdown:OfflineExtension
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false  # it would import builds of the kernels that this CPU cannot run
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            inherited_members: true
            merge_init_into_class: false
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "!^settings_type$"]
nav:
  - README.md
  - User guide: [data.md, columns.md, tables.md, anomalies.md, recipes.md, report.md, luigi.md, retraining.md, gate.md, workflows.md, estimators.md, export.md, gpu.md, moving.md]
  - Models: [models.md, rbm.md, synthesis.md, genomes.md, proteins.md, ratings.md, sequences.md, segmentation.md, deep.md, energy.md, contrastive.md, spiking.md]
  - The tutorial:
      - tutorial/README.md
      - tutorial/logreg.md
      - tutorial/mlp.md
      - tutorial/lenet.md
      - tutorial/autoencoders.md
      - tutorial/sda.md
      - tutorial/rbm.md
      - tutorial/dbn.md
      - tutorial/rnnslu.md
      - tutorial/lstm.md
      - tutorial/rnnrbm.md
      - tutorial/fcn.md
      - tutorial/unet.md
      - tutorial/cnn1d.md
  - Reference: [settings.md, api.md, kernels.md, formats.md, model-format.md]
  - Results:
      - published.md
      - benchmarks.md
      - benchmarks/training.md
      - benchmarks/inference.md
      - benchmarks/quality.md
      - benchmarks/pipeline.md
  - Development: [architecture.md, extending.md]

# Which packages come from conda-forge. Version bounds are in pyproject.toml, and pip checks them.
# conda-forge's PyTorch has CUDA only where there is a GPU; its Gymnasium and ale-py are too old.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch
  - numpy
  - matplotlib-base
  - jupyterlab
  - ipywidgets
  - pip
  - pip:
      - --editable .[dev]

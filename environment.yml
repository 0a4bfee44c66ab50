# Python comes from conda-forge; the packages come from pyproject.toml, pinned by constraints.txt.
# Run in this folder:  micromamba create -f environment.yml
# For standard TensorRT, replace "rtx" with "standard" below.
name: nbhelpers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - cxx-compiler  # for torch.compile
  - c-compiler
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[rtx,quantize,speech,serve,dev]

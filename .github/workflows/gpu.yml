# Started by hand: a self-hosted runner should not run code from strangers' pull requests.
name: GPU
on:
  workflow_dispatch:
    inputs:
      tensorrt:
        description: Which TensorRT
        type: choice
        options: [rtx, standard]
permissions:
  contents: read
jobs:
  gpu:
    runs-on: [self-hosted, gpu]
    # The notebooks run one at a time, and from a cold cache they alone take over two hours.
    timeout-minutes: 360
    env:
      NBHELPERS_REQUIRE: gpu
      TENSORRT: ${{ inputs.tensorrt }}
    steps:
      - uses: actions/checkout@v4
      - run: make onnxruntime-gpu
      - run: .venv/bin/nbhelpers doctor
      - run: make test

name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", constraints: "-c constraints.txt", torch: "pytorch-cpu=2.13" }
          - { python: "3.13", constraints: "", torch: pytorch-cpu } # the newest anndata, scanpy and pandas
    defaults:
      run:
        shell: bash -el {0}
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: test
          create-args: python=${{ matrix.python }} ${{ matrix.torch }} pip
      - run: pip install ${{ matrix.constraints }} -e ".[dev]"
      - if: matrix.python == '3.11'
        run: ruff check . && ruff format --check . && mypy && sphinx-build -q -W docs docs/_build/html
      - run: pytest -q -n auto

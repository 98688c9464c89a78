name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.versions }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - versions: pinned
            conda: python=3.11 pytorch-cpu=2.13
            pip: -c constraints.txt -e ".[dev]"
          - versions: oldest
            conda: python=3.11 pytorch-cpu=2.4 numpy=2.0
            pip: -c oldest.txt -e ".[test,mudata]"
            pytest: -W ignore::DeprecationWarning # old libraries use what newer ones of their own have deprecated
          - versions: newest # without mudata, which holds anndata back
            conda: python=3.13 pytorch-cpu
            pip: -e ".[test]"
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
          create-args: ${{ matrix.conda }} pip
      - name: Pin each dependency to its declared minimum
        if: matrix.versions == 'oldest'
        run: sed -nE '/^dependencies/,/^]/s/^ *"(.+)>=([0-9.]+)",.*/\1==\2/p' pyproject.toml | grep -Ev '^(torch|numpy)=' | tee oldest.txt
      - run: pip install ${{ matrix.pip }}
      - if: matrix.versions == 'pinned'
        run: ruff check . && ruff format --check . && mypy && sphinx-build -q -W docs docs/_build/html
      - run: pytest -q -n auto ${{ matrix.pytest }}

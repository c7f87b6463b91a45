name: Tests and wheels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  browser:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm  # Debian has Chromium as a package, which the script installs.
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD" && .ci/consumers browser

  tests:
    strategy:
      fail-fast: false
      matrix:
        # `samples`, and the tests themselves, use calls that Windows lacks.
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install -c .ci/requirements/tools.txt -e ".[test]"
      - run: pytest -q -n auto

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install -c .ci/requirements/tools.txt cibuildwheel
      - run: python -m cibuildwheel --output-dir wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheels/*.whl

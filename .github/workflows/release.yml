name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: "1.95"
          manylinux: "2_28"
          args: --release --strip --out dist
      - name: Install the wheel, and get an answer
        run: |
          pip install --no-index dist/*.whl
          mkdir "$RUNNER_TEMP/model"
          cp tests/fixtures/llama/* tests/fixtures/tokenizer*.json "$RUNNER_TEMP/model"
          plimsoll chat "$RUNNER_TEMP/model" --max-tokens 8 -p hello < /dev/null
          plimsoll selftest --device cpu
      # The wheel's binary, so that the archive too runs on old releases of glibc.
      - name: Pack the archive
        run: CARGO_TARGET_DIR="$RUNNER_TEMP" scripts/release.sh "$(command -v plimsoll)" && cp dist/*.whl "$RUNNER_TEMP/dist"
      - uses: actions/upload-artifact@v4
        with:
          name: plimsoll-${{ matrix.target }}
          path: ${{ runner.temp }}/dist
          if-no-files-found: error

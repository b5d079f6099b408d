# Builds the packages and, for a tag such as v0.1.0, publishes them on GitHub and on PyPI.
#
# UNTRIED: this workflow has never run, and ax has never been built for macOS or for ARM. Only actionlint checks it.
# Start it by hand first, which publishes nothing. PyPI must trust this workflow and its environment `release`.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        # A binary needs the glibc that it was built on, so Linux is the oldest that there is. macOS gets only the client.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: scripts/release
      - name: Try the client
        if: runner.os == 'macOS'
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/venv/bin/ax" version
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.os }}
          path: dist

  test:
    needs: package
    strategy:
      matrix:
        arch: ["", "-arm"]
    runs-on: ubuntu-24.04${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          name: ubuntu-22.04${{ matrix.arch }}
          path: dist
      - name: The .deb's profile lets an ordinary user make sandboxes
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=1
          sudo apt-get update
          sudo apt-get install --yes python3-venv ./dist/*.deb
          ax doctor
          sudo apt-get purge --yes ax
      - name: Each package works
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          sudo scripts/test-release dist

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - name: Check the tag, and add the SDK alone for other systems
        run: |
          test -e "dist/ax-${GITHUB_REF_NAME#v}-linux-x86_64.tar.gz"
          python3 -m pip wheel --no-deps --wheel-dir dist sdk/python
          mkdir wheels
          cp dist/*.whl wheels
          (cd dist && sha256sum -- * >../SHA256SUMS)
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md." dist/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels

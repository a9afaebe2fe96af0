name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    container:
      image: golang:1.26-bookworm # .ci/run installs Debian's packages
      options: --init # reaps the servers that tests kill
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # integration/rolling builds the last release
      - uses: mamba-org/setup-micromamba@v2 # .ci/run takes MySQL and further PostgreSQL versions from conda-forge
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run

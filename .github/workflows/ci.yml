name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: '0 3 * * 1'

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # one check installs from this clone's git URL
      - uses: actions/setup-python@v6
        with:
          # The last is the default, and gets the pinned versions. The other gets the newest jax.
          python-version: |
            3.13
            3.11
      - run: .ci/run ${{ github.event_name == 'schedule' && '--all' || '' }}

name: btest

on: [push, pull_request]

permissions:
  contents: read

jobs:
  btest:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        zeek: ["8.0", "9.0", "lts", "latest"]
    container: zeek/zeek:${{ matrix.zeek }}
    steps:
      - uses: actions/checkout@v4
      - name: Install the bridge, as zkg would
        run: |
          apt-get update
          apt-get install -y --no-install-recommends python3-venv tzdata
          sh zeek-pkg/install-programs
      - name: Run the btests
        working-directory: testing/btest
        run: btest -j -d

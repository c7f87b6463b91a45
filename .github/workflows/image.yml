name: Worker image

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t beam-envlog .
      - name: Convert in it, as a user who is not root
        run: |
          run() { docker run --rm --user "$(id -u)" -v "$PWD:/data" --entrypoint beam-envlog beam-envlog "$@"; }
          run convert /data/examples/cartpole -o /data/out --workers 2
          run verify /data/out

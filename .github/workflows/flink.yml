name: Flink

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  convert:
    runs-on: ubuntu-latest
    env:
      BEAM: 2.79.0
      ARTIFACT: beam-runners-flink-2.2-job-server
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: "17"
      - run: pip install -c .ci/requirements/tools.txt -e ".[test]" "apache-beam==$BEAM"
      - run: mvn -B -q dependency:copy "-Dartifact=org.apache.beam:$ARTIFACT:$BEAM" -DoutputDirectory=jars
      - run: FLINK_JOB_SERVER="$PWD/jars/$ARTIFACT-$BEAM.jar" pytest -q tests/runners/test_portable.py -k flink

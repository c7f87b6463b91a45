# A standalone Flink cluster with two slots, and a pool of Python workers. docs/runners.md has the command to submit.
#
#   DATA=/path/to/data docker compose -f examples/flink/compose.yaml up --build
#
# DATA has the same path inside the workers, so the sources and the output go under it.
x-flink: &flink
  image: flink:2.2.1
  environment:
    FLINK_PROPERTIES: |
      jobmanager.rpc.address: jobmanager
      taskmanager.numberOfTaskSlots: 2

services:
  jobmanager:
    <<: *flink
    command: jobmanager
    ports:
      - 127.0.0.1:8081:8081

  taskmanager:
    <<: *flink
    command: taskmanager
    depends_on: [jobmanager]

  workers:
    build: ../..
    command: --worker_pool
    # The task manager and the workers call each other on localhost.
    network_mode: service:taskmanager
    user: ${DATA_OWNER:-1000}
    environment:
      # Otherwise each worker first makes a virtual environment, in a folder that only root may write to.
      RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT: "1"
    volumes:
      - ${DATA:?set DATA to the folder of your sources and output}:${DATA}

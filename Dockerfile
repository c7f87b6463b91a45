# A Beam SDK worker image with beam_envlog in it. It also runs the command line:
#
#   docker build -t beam-envlog .
#   docker run --rm -v "$PWD:/data" --entrypoint beam-envlog beam-envlog convert /data/logs -o /data/out
#
# Both versions must be those of the machine that submits the job.
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.79.0

# The same base as below, so that the compiled core matches its C library. It has a compiler.
FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS build
WORKDIR /src
COPY pyproject.toml setup.py MANIFEST.in README.md ./
COPY beam_envlog beam_envlog
COPY transforms transforms
COPY pipelines pipelines
RUN pip wheel --no-cache-dir --no-deps --wheel-dir wheels .

FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION}
ARG BEAM_VERSION
WORKDIR /opt/beam_envlog
COPY --from=build /src/wheels wheels
RUN pip install --no-cache-dir "apache-beam==${BEAM_VERSION}" "$(echo wheels/*.whl)[hdf5,hub,lerobot,ros,zarr]" && beam-envlog --version
# The entry point stays Beam's, which runners expect.

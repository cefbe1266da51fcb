# One image for a Flex Template's launcher and for its workers. Build it from the project's root:
#   docker build --platform linux/amd64 --file deploy/Dockerfile --build-arg EXTRAS=gcp,images --tag IMAGE .
ARG BEAM=2.78.0
FROM apache/beam_python3.12_sdk:${BEAM} AS beam
FROM gcr.io/dataflow-templates-base/python312-template-launcher-base:latest AS launcher

FROM python:3.12-slim
ARG BEAM
ARG EXTRAS=gcp
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY schemas schemas
COPY transforms transforms
COPY pipeline pipeline
COPY loaders loaders
RUN pip install --no-cache-dir "apache-beam[gcp]==${BEAM}" ".[gcp,${EXTRAS}]"

WORKDIR /template
COPY deploy/launcher.py ./
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/launcher.py

# Workers start here. Dataflow names the launcher's program itself.
ENTRYPOINT ["/opt/apache/beam/boot"]

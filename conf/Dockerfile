# The driver and executor image for Spark on Kubernetes. From the repository's root:
#   docker build -f conf/Dockerfile -t registry.example/cbir:0.1.0 .
ARG SPARK_VERSION=4.3.0
FROM apache/spark:${SPARK_VERSION} AS spark

# Spark's own image has an older Python, so Spark and its entrypoint are copied onto Python's.
FROM python:3.14-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends default-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 185 --create-home spark
COPY --from=spark --chown=spark /opt/spark /opt/spark
COPY --from=spark /opt/entrypoint.sh /opt/decom.sh /opt/

COPY pyproject.toml README.md LICENSE /opt/cbir/
COPY lib /opt/cbir/lib
COPY jobs /opt/cbir/jobs
# EXTRAS=[neural] adds PyTorch. spark-submit supplies the pyspark that matches its jars.
ARG EXTRAS=""
RUN pip install --no-cache-dir "/opt/cbir${EXTRAS}" && pip uninstall --yes pyspark py4j

ENV SPARK_HOME=/opt/spark \
    JAVA_HOME=/usr/lib/jvm/default-java \
    PYSPARK_PYTHON=/usr/local/bin/python3
USER 185
WORKDIR /opt/spark/work-dir
# Spark starts its pods with the argument `driver` or `executor`, which only this script knows.
ENTRYPOINT ["/opt/entrypoint.sh"]

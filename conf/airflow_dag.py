"""Reindex nightly on YARN from Airflow 3, through its Apache Spark provider."""

from datetime import datetime, timedelta

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import DAG

with DAG(
    "cbir_reindex",
    schedule="0 3 * * *",
    start_date=datetime(2027, 1, 1),
    catchup=False,
    max_active_runs=1,
):
    SparkSubmitOperator(
        task_id="index",
        conn_id="spark_default",
        # Only a driver inside the cluster has the archive unpacked in its working directory.
        deploy_mode="cluster",
        application="/opt/cbir/jobs/index.py",
        application_args=["s3://bucket/photos", "s3://bucket/index"],
        archives="/opt/cbir/dist/environment.tar.gz#environment",
        conf={
            "spark.pyspark.python": "./environment/bin/python",
            "spark.driver.memoryOverhead": "2g",
            "spark.executor.memoryOverhead": "6g",  # the Python workers
        },
        executor_cores=4,
        executor_memory="4g",
        retries=2,  # a retry resumes where the failed run stopped
        retry_delay=timedelta(minutes=10),
    )

"""What spark-submit puts in the environment, read without importing pyspark."""

import os


def is_submitted() -> bool:
    """Return whether spark-submit started this process beside a JVM."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def get_default_remote() -> str | None:
    """Return the Spark Connect URL that `spark-submit --remote`, or the user, has exported."""
    return os.environ.get("SPARK_REMOTE")

"""The baseline for a Spark job: start a session, run K-Means on 1,000 rows, and write Parquet.

spark-submit --master MASTER scripts/bench/bare_spark.py OUTPUT_DIRECTORY
"""

import sys

import numpy as np
from pyspark.ml.clustering import KMeans
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

if __name__ == "__main__":
    spark = SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    points = np.random.default_rng(0).normal(size=(1000, 96))
    rows = spark.createDataFrame([(Vectors.dense(point),) for point in points], ["features"])
    KMeans(k=32, seed=1).fit(rows).transform(rows).write.mode("overwrite").parquet(sys.argv[1])
    spark.stop()

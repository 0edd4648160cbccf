"""The executor for a Spark cluster, through a classic session or Spark Connect."""

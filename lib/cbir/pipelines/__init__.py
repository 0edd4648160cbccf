"""The jobs, each written once against `Executor`. Start at a subpackage's `pipeline.py`."""

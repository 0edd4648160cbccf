"""Index storage, local or in an object store: manifests, snapshots and the Parquet layout."""

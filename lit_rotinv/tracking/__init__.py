"""Run directories, the MLflow store and its published snapshot."""

"""The folder that a dry run puts first on PYTHONPATH."""

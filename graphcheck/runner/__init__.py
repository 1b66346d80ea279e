"""The script's process: start, budget, stop, protection of files."""

"""Runs the script in processes of its own: starts them, protects the files, and stops them."""

"""A result as text, JSON, SARIF, a picture or HTML. Nothing here imports torch."""

"""A result as text, JSON, SARIF or a picture. Nothing here imports torch."""

"""Command-line flags as frozen dataclasses, one for each section, and their rules. Nothing here imports torch."""

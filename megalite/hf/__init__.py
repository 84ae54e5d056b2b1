"""Models in from and out to Hugging Face's format, in one CPU process. `transformers` is not needed."""

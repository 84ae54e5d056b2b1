"""Conversion from and to Hugging Face's format, in one CPU process and without `transformers`.

Start at `convert.py`. To add a model family, add a table to `families.py`.
"""

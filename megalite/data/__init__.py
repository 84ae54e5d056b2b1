"""Text to tokens, tokens to samples, samples to batches. Start at `builder.open_data`."""

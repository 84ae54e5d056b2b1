"""Text to tokens, tokens to samples, samples to batches. Start at `dataloader.open_data`."""

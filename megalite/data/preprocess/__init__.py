"""Text files to .bin and .idx datasets: `readers` makes batches, `workers` tokenize them, and `run` writes them."""

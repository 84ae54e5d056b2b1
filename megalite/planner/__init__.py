"""Predicts a layout's memory and step time from the trainer's own parts, run on meta tensors, and ranks layouts."""

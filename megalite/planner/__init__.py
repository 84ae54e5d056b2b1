"""Predicts a layout's memory and step time by running the trainer's own parts on meta tensors, and ranks layouts.

trace.py measures units and buckets with meter.py, at the rates of hardware.py. memory.py and timing.py add those up
over a pipeline schedule, predictor.py does so for a `Config`, and search.py chooses the configs to try.
"""

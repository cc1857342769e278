"""Turns a Python model into one TorchScript file that `shardprof split` can cut."""

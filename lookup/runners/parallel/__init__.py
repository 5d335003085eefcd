"""Tensor parallelism: one model on several devices, with a process for each. Rank 0 is the engine's own."""

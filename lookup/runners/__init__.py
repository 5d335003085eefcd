"""Runners: a `ForwardBatch` goes in, and a `StepOutput` with the sampled tokens comes out."""

"""Requests, the scheduler, the KV cache manager and the decode loop."""

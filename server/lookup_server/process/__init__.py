"""A model in a process of its own, where it shares the GIL with neither the HTTP server nor another model."""

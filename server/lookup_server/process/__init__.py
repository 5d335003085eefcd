"""The engine in a process of its own, where it doesn't share the GIL with the HTTP server."""

"""The cuda runner's benchmark. It needs no network and no web packages: see docs/dev/cuda.md."""

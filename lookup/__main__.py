"""`python -m lookup`. The library imports nothing of the server, so it goes by the installed command."""

from importlib.metadata import distribution

distribution("lookup-server").entry_points["lookup"].load()()

"""The HTTP server and the command line. Nothing here is a public Python interface."""

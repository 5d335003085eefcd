"""How busy the server keeps a simulated GPU."""

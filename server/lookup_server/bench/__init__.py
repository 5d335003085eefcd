"""`lookup bench`: a client that times OpenAI-compatible servers against each other."""

"""llama.cpp's files: their header, their blocks of weights, and what their names and metadata mean."""

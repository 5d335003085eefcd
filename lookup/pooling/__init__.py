"""Models that give a vector or a score for a whole text: embedders and rerankers."""

"""What a checkpoint means: its files, its family, and the description of its layers."""

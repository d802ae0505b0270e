"""What a compile leaves behind, and how it is stored and run."""

"""What plugins hand over, and how the core finds and applies it."""

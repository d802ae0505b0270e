"""What plugins hand to the core, and what they are handed."""

"""What a user chooses for a compile, and the limits on it."""

"""What plugin authors use: a package to start from, and checks of what they make of it."""

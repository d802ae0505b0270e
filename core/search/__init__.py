"""Goals, moves, and the one search among them."""

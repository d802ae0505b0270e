"""TOSA: its operators, the builder that checks them, and its files."""

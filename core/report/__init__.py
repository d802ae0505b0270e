"""A build in words, tables and a page."""

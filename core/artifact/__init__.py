"""A build as it is put together and stored, and as firmware sees it."""

"""What a caller asks for: building and checking a request, its identity, and its answer."""

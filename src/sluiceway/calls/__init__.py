"""A call to a provider, in no vendor's terms: what it sends, what it may take, and how it ends."""

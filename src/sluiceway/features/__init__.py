"""What the core does not know of. No feature imports another, and `wiring.py` lists them."""

"""Jobs under a seeded schedule of faults, checked against the simulator's own books."""

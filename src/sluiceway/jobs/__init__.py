"""What every door shares: taking a request in, acting on jobs and waiting for their outcomes."""

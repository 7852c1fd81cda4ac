"""What the scenarios share: servers, the systems under test, meters and scoring."""

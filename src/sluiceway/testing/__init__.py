"""The provider simulator, and helpers for users' own tests."""

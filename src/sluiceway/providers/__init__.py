"""The model APIs, behind one small protocol."""

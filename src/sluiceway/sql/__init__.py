"""The connection to PostgreSQL or SQLite, and the means to write many rows in one statement."""

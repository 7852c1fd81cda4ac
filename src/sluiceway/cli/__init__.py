"""The commands and the file formats that they read and write."""

"""Watching, checking and logging a program while it runs."""

"""Keeps the manual's figures in one file, and writes its tables and its chart from that."""

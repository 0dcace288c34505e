"""Checks of a graph and of its numbers, and reports about both."""

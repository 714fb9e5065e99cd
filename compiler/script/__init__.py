"""Reads model scripts: `parse` gives statements, and `bind` turns them into a `Recipe`."""

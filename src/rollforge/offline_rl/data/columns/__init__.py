"""Matching a table's columns to fields, and parsing their cells."""

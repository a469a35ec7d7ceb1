"""One reader for each file format of control data."""

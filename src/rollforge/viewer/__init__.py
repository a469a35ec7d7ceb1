"""The browser viewer for run directories."""

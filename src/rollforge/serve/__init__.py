"""HTTP servers for environments and models."""

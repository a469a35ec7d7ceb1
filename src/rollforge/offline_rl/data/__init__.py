"""Loading logged control episodes into a data set."""

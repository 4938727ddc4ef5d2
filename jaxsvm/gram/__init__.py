"""The kernel matrix as a linear operator. No module here chooses an algorithm."""

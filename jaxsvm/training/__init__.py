"""The host's side of a fit: a plan, and one loop that carries it out on a batch of problems."""

"""The dual problem, the reductions to it, its certificate, and the model that a solution is."""

"""Steps on one dual problem whose matrix is at hand. They know nothing of labels, C or nu."""

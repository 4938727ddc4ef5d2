"""Train on scikit-learn's bundled handwritten digits, and print the model's certificate."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxsvm import SVC

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
model = SVC(C=10).fit(X, y)
print(f"test accuracy: {model.score(X_test, y_test):.4f}")
print(f"support vectors: {len(model.support_)} of {len(X)} rows, by {model.solver_}")
print(f"converged: {model.converged_}")
print(f"KKT violation: {model.kkt_violation_:.1e}, duality gap: {model.duality_gap_:.1e}")

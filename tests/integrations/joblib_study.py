"""The search that joblib's tests run."""

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC


def search(n_jobs=None):
    """The best parameters, and every fold's score."""
    pixels, digits = load_digits(return_X_y=True)
    grid = {"svc__C": [0.1, 1, 10], "svc__gamma": [0.001, 0.1]}
    done = GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid, cv=3, n_jobs=n_jobs).fit(
        pixels[:600], digits[:600]
    )
    return done.best_params_, [done.cv_results_[f"split{fold}_test_score"].tolist() for fold in range(3)]

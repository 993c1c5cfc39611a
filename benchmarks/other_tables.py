"""The estimators' defaults on tables that had no part in choosing them, beside scikit-learn's.

Five-fold cross-validation on the tables that scikit-learn ships and on some of statsmodels'.
"""

import numpy as np
import scipy.stats
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import anes96, engel, randhie, star98

import tfsvi
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor


def regression(x, y, x_test, y_test):
    ours = tfsvi.metrics.evaluate(
        BayesianRegressor(random_state=0).fit(x, y).model_, x_test, y_test
    )
    linear = make_pipeline(StandardScaler(), BayesianRidge()).fit(x, y)
    mean, stddev = linear.predict(x_test, return_std=True)
    trees = HistGradientBoostingRegressor(random_state=0).fit(x, y).predict(x_test)
    return {
        "RMSE": ours["rmse"],
        "Linear": np.sqrt(np.mean((mean - y_test) ** 2)),
        "Boosted trees": np.sqrt(np.mean((trees - y_test) ** 2)),
        "Log-likelihood": ours["log_likelihood"],
        "Linear's": scipy.stats.norm.logpdf(y_test, mean, stddev).mean(),
        "90% coverage": ours["coverage"],
    }


def classification(x, y, x_test, y_test):
    estimators = {
        "tfsvi": BayesianClassifier(random_state=0),
        "Linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        "Boosted trees": HistGradientBoostingClassifier(random_state=0),
    }
    scores = {}
    for name, estimator in estimators.items():
        scores[f"{name}, accuracy"] = estimator.fit(x, y).score(x_test, y_test)
        probabilities = estimator.predict_proba(x_test)
        scores[f"{name}, log-likelihood"] = -log_loss(y_test, probabilities, labels=np.unique(y))
    return scores


def report(scores, tables):
    for index, (name, (x, y)) in enumerate(tables.items()):
        x, y = np.asarray(x), np.asarray(y)
        folds = KFold(5, shuffle=True, random_state=0).split(x)
        found = [scores(x[train], y[train], x[test], y[test]) for train, test in folds]
        if not index:
            print(f"\n| Table | Rows | {' | '.join(found[0])} |\n{'|---' * (2 + len(found[0]))}|")
        cells = [f"{np.mean([each[key] for each in found]):.3g}" for key in found[0]]
        print(f"| {name} | {len(x):,} | {' | '.join(cells)} |", flush=True)


def main():
    values = {"diabetes": datasets.load_diabetes(return_X_y=True, scaled=False)}
    names = "iris", "wine", "breast_cancer", "digits"
    labels = {name: getattr(datasets, f"load_{name}")(return_X_y=True) for name in names}
    households, visits, schools, voters = (each.load() for each in (engel, randhie, star98, anes96))
    values["engel"] = households.data[["income"]], households.data["foodexp"]
    values["star98"] = schools.exog, schools.endog["NABOVE"] / schools.endog.sum(axis=1)
    values["randhie"] = visits.exog, visits.endog
    labels["anes96"] = voters.exog, voters.endog
    report(regression, values)
    report(classification, labels)


if __name__ == "__main__":
    main()

"""The default recipe for tables, beside scikit-learn's linear models, MLP and gradient boosting.

    python benchmarks/small_nets.py                  everything
    python benchmarks/small_nets.py tables --only iris energy
    python benchmarks/small_nets.py curve speed

Every model has its default settings and the same five folds of the complete rows. `--data` is a
folder with the files that TABLES names. It needs scikit-learn.
"""

import argparse
import logging
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_classification, make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import minnet
from minnet.sklearn import NetClassifier, NetRegressor

CLASSES, VALUES = {"task": "classification"}, {"task": "regression"}
TABLES = {  # each file, and how to read it
    "ionosphere": ("tables/ionosphere.csv", CLASSES),
    "breast-cancer": ("tables/breast-cancer-wisconsin.data", CLASSES | {"drop": 0}),
    "winequality-red": ("tables/winequality-red.csv", CLASSES),
    "iris": ("tables/iris.csv", CLASSES),
    "digits": ("tables/digits.csv.gz", CLASSES),
    "TOX-171": ("tables/TOX-171.mat", CLASSES),
    "concrete": ("regression/concrete.txt", VALUES),
    "energy": ("regression/energy.txt", VALUES),
    "abalone": ("tables/abalone.csv", VALUES),
    "auto-mpg": ("tables/auto-mpg.data", VALUES | {"target": 0, "drop": 8}),
}


def models(classes):
    def scaled(model):
        return make_pipeline(StandardScaler(), model)

    if classes:
        return {
            "minnet": NetClassifier(random_state=0),
            "linear": scaled(LogisticRegression(max_iter=1000)),
            "MLP": scaled(MLPClassifier(random_state=0)),
            "boosting": HistGradientBoostingClassifier(random_state=0),
        }
    mlp = TransformedTargetRegressor(MLPRegressor(random_state=0), transformer=StandardScaler())
    return {
        "minnet": NetRegressor(random_state=0),
        "linear": scaled(Ridge()),
        "MLP": scaled(mlp),
        "boosting": HistGradientBoostingRegressor(random_state=0),
    }


def cross_validate(model, x, y, classes):
    """The log loss or RMSE over five folds, and the share that 90% intervals cover, if any."""
    guesses, inside = np.empty((len(y), classes or 1)), []
    folds = (StratifiedKFold if classes else KFold)(5, shuffle=True, random_state=0)
    for train, test in folds.split(x, y):
        model.fit(x[train], y[train])
        predict = model.predict_proba if classes else model.predict
        guesses[test] = predict(x[test]).reshape(len(test), -1)
        if hasattr(model, "predict_interval"):
            low, high = model.predict_interval(x[test])
            inside += list((low <= y[test]) & (y[test] <= high))
    score = (log_loss if classes else root_mean_squared_error)(y, guesses)
    return score, f"{np.mean(inside):.1%}" if inside else ""


def tables(args):
    names, rows = list(models(0)), []
    print(f"| log loss, or RMSE | {' | '.join(names)} | 90% intervals cover |\n{'|---' * 6}|")
    for title in args.only:
        file, options = TABLES[title]
        table = minnet.read_table(args.data / file, **options)
        x, y = (np.array(column) for column in zip(*table, strict=True))
        complete, classes = ~np.isnan(x).any(axis=1), len(table.classes or ())
        x, y = x[complete], y[complete]
        found = [cross_validate(one, x, y.ravel(), classes) for one in models(classes).values()]
        rows.append([score for score, _ in found])
        cells = " | ".join(f"{score:#.3g}" for score in rows[-1])
        print(f"| {title} | {cells} | {found[0][1]} |", flush=True)
    ratios = np.exp(np.log(rows).mean(axis=0) - np.log(rows).mean(axis=0)[-1])
    print(f"| geometric mean, over boosting's | {' | '.join(f'{r:.2f}' for r in ratios)} | |")


def curve(args):
    x, between = np.linspace(-1, 1, 100)[:, None], np.linspace(-1, 1, 1001)[:, None]
    y, wanted = ((np.sin(9 * v) * np.exp(-(v**2)) + v)[:, 0] for v in (x, between))
    fits = (NetRegressor(random_state=seed).fit(x, y) for seed in range(3))
    errors = [root_mean_squared_error(wanted, fit.predict(between)) for fit in fits]
    print("100 points of sin(9x) exp(-x^2) + x, RMSE by seed:", *(f"{e:.6f}" for e in errors))


def speed(args):
    """Tuning is part of minnet's fit and of no other's, so its seconds are also given by net.

    The linear model, which takes little time, is not counted as one.
    """
    problems = {
        "classes": (
            NetClassifier,
            2,
            make_classification(1000, 20, n_informative=6, random_state=0),
        ),
        "values": (NetRegressor, 0, make_friedman1(1000, 20, noise=1, random_state=0)),
    }
    print(
        "| seconds for 1,000 x 20 | minnet | for each net tried | with hidden=32 | MLP | boosting |"
    )
    print("|---" * 6 + "|")
    for title, (kind, classes, data) in problems.items():
        peers, seconds = models(classes), []
        for model in (peers["minnet"], kind(32, random_state=0), peers["MLP"], peers["boosting"]):
            started = time.perf_counter()
            model.fit(*data)
            seconds.append(time.perf_counter() - started)
        nets = {trial.net for trial in peers["minnet"].trials_} - {"linear"}
        seconds.insert(1, seconds[0] / len(nets))
        print(f"| {title} | {' | '.join(f'{one:.1f}' for one in seconds)} |", flush=True)


def main():
    cases = {case.__name__: case for case in (tables, curve, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(cases))
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data"
    )
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    logging.getLogger("minnet").setLevel("WARNING")
    with warnings.catch_warnings(action="ignore"):
        for name in args.cases or cases:
            cases[name](args)
            print()


if __name__ == "__main__":
    main()

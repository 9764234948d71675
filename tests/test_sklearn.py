import pickle

import numpy as np
import pytest
from support import extra

import minnet

extra("sklearn")

from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

from minnet.sklearn import NetClassifier, NetRegressor  # noqa: E402

X = np.random.default_rng(0).uniform(-1, 1, (80, 2))
Y = 50 * np.sin(3 * X[:, 0]) + X[:, 1]
LABELS = np.where(X[:, 0] * X[:, 1] > 0, "same", "other")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [NetRegressor, NetClassifier])
def test_scikit_learns_own_checks_pass(kind):
    check_estimator(kind(hidden=3, epochs=10))


@pytest.mark.filterwarnings("error")
def test_the_defaults_learn_and_print_nothing(capfd):
    for net, y, name in ((NetRegressor, Y, "Bayesian LM"), (NetClassifier, LABELS, "SCG")):
        fitted = net(random_state=0, epochs=60).fit(X[:60], y[:60])
        assert fitted.optimizer_.name == name
        assert pickle.loads(pickle.dumps(fitted)).score(X[60:], y[60:]) >= 0.9
    assert capfd.readouterr() == ("", "")
    minnet.plan(minnet.feedforward(), (X, Y))
    assert "80 samples" in capfd.readouterr().err


def test_a_search_over_a_pipeline_in_two_processes(tmp_path, monkeypatch):
    # Left in /dev/shm, joblib's folder would look like a leak to a test of workers beside this one.
    monkeypatch.setenv("JOBLIB_TEMP_FOLDER", str(tmp_path))
    pipeline = make_pipeline(StandardScaler(), NetRegressor(epochs=20, random_state=0))
    grid = {"netregressor__hidden": [(), 4]}
    try:
        search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, Y)
    finally:
        extra("joblib.externals.loky").get_reusable_executor().shutdown()
    assert search.best_params_ == {"netregressor__hidden": 4}
    assert search.best_score_ > 0.95


def test_auto_looks_at_the_size_of_the_problem_and_never_at_the_budget():
    assert NetRegressor(hidden=200, epochs=1).fit(X, Y).optimizer_.name == "SCG"
    many = NetRegressor(epochs=0).fit(X.repeat(300, axis=0), Y.repeat(300))
    assert many.optimizer_.name == "Adam"
    with pytest.raises(minnet.OutOfMemoryError, match="scg"):
        NetRegressor(hidden=100, budget="1MiB").fit(X, Y)


def test_xor_is_learnt():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert NetClassifier(random_state=0).fit(x, y).score(x, y) == 1
    assert NetClassifier(random_state=0, batch_size=4).fit(x, y).score(x, y) == 1


def test_the_other_options_reach_the_run(tmp_path):
    seen = []
    net = NetRegressor(random_state=0, spill=True, checkpoint=tmp_path, callbacks=[seen.append])
    for epochs in (2, 3):
        net.set_params(epochs=epochs).fit(X, Y)
    assert [epoch.number for epoch in seen] == [1, 2, 3]


def test_a_stored_run_resumes_with_the_seed_that_it_drew(tmp_path):
    first, again = (NetRegressor(epochs=2, checkpoint=tmp_path).fit(X, Y) for _ in range(2))
    np.testing.assert_array_equal(first.predict(X), again.predict(X))


def test_the_model_knows_the_columns_and_the_labels():
    frame = extra("pandas").DataFrame(X * [1, 100], columns=["a", "b"])
    fitted = NetClassifier(epochs=30, random_state=0).fit(frame, np.where(Y > 0, "up", "down"))
    for model in (fitted.model_, pickle.loads(pickle.dumps(fitted.model_))):
        assert model.predict(frame[["b", "a"]]).tolist() == fitted.predict(frame).tolist()


def test_folds_choose_the_net_unless_it_is_given_and_give_intervals(monkeypatch):
    monkeypatch.setattr("minnet.training.search.PRIORS", (1,))
    monkeypatch.setattr("minnet.sklearn.FEW_CELLS", 0)
    free, given = (NetRegressor(hidden, folds=2, epochs=5).fit(X, Y) for hidden in (None, 3))
    on_steps = {"32 units on steps", "32 x 32 units on steps"}
    assert {trial.net for trial in free.trials_} == {"linear", "10 units", "32 units"} | on_steps
    assert given.model_.net == minnet.feedforward(6)
    low, high = given.predict_interval(X)
    np.testing.assert_allclose((low + high) / 2, given.predict(X))
    assert low.dtype == np.float64 and (low < high).all()


def test_class_weights_go_by_the_users_labels():
    fitted = NetClassifier(hidden=(), class_weights={"same": 100}, random_state=0).fit(X, LABELS)
    assert set(fitted.predict(X)) == {"same"}
    with pytest.raises(minnet.UsageError, match="'sane'"):
        NetClassifier(class_weights={"sane": 2}).fit(X, LABELS)

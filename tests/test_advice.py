import pickle

import execnet
import pytest

import minnet
from minnet.advice import Advice, advice, advice_in, for_the_shell, joined, phrase
from minnet.notices import warn


@pytest.mark.parametrize(
    ("message", "python", "shell"),
    [
        (advice("budget", "2MiB"), 'budget="2MiB"', "--budget 2MiB"),
        (advice("spill", True), "spill=True", "--spill"),
        (advice("encoding"), "encoding=", "--encoding"),
        (advice("drop", ["a b", "c"]), 'drop=["a b", "c"]', "--drop 'a b' --drop c"),
        (phrase("minnet.plan", "minnet plan"), "minnet.plan", "minnet plan"),
    ],
)
def test_python_and_the_shell_each_spell_advice(message, python, shell):
    assert "Try " + message + "." == f"Try {python}."
    assert for_the_shell("Try " + message + ".") == f"Try {shell}."


def test_advice_survives_an_error_a_wrapping_and_a_pickle():
    error = minnet.UsageError(joined(" or ", [advice("seed", 1), advice("threads", 2)]))
    wrapped = minnet.DataError("a.csv: " + str(pickle.loads(pickle.dumps(error))))
    assert advice_in(wrapped) == [Advice("seed", 1), Advice("threads", 2)]
    assert for_the_shell(str(wrapped)) == "a.csv: --seed 1 or --threads 2"


def test_a_warning_keeps_its_advice_but_shows_test_runners_plain_text():
    with pytest.warns(minnet.MinnetWarning) as caught:
        warn("Try " + advice("seed", 1))
    warning = pickle.loads(pickle.dumps(caught[0].message))
    assert advice_in(warning) == [Advice("seed", 1)]
    assert execnet.loads(execnet.dumps((str(warning), warning.args))) == (
        "Try seed=1",
        ("Try seed=1",),
    )

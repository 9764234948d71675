"""From a text file to generated text, in the shell."""

import json
import shlex

from oracle import assert_same_bits

import minnet
from minnet.cli.app import main

TEXT = "to be, or not to be\n" * 20


def test_train_resume_evaluate_and_generate(tmp_path, capsys, monkeypatch):
    def run(command, status=0):
        assert main([*shlex.split(command), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "play.txt").write_text(TEXT)
    run("train play.txt --net transformer:8,1,2 --length 8 --epochs 1 --out run")
    assert run("train play.txt --epochs 2 --out run")["epochs_run"] == 1
    data, model = minnet.read_text("play.txt", 8), minnet.load("run")
    wanted = minnet.train(minnet.transformer(8, 1, 2), data, epochs=2, validation=0.1).model
    assert_same_bits(model, wanted)
    assert run("evaluate run play.txt")["loss"] == model.evaluate(data)["loss"]
    assert run("generate run 'to be' --count 9 --seed 3")["text"] == model.generate(
        "to be", 9, seed=3
    )
    assert run("plan play.txt --start run --validation play.txt")["peak"]
    assert run("generate run --prompt to --count 2")["text"] == model.generate("to", 2)
    assert run("plan --net transformer:8,1,2 --shape 8 --classes 40000")["peak"] > 40_000 * 8 * 4
    (tmp_path / "prose.txt").write_text("To be, or not, to be\nthat is it.\n" * 9)
    assert "--net transformer" in str(run("plan prose.txt", 2))
    assert "vocabulary" in str(run("generate run Q", 2))
    assert "minnet generate" in str(run("predict run play.txt", 2))
    assert "--target" in str(run("plan play.txt --net transformer --target 1", 2))

"""Text and tokens, from the file to a saved model and what it generates."""

import pickle

import numpy as np
import pytest
from oracle import assert_same_bits
from support import extra

import minnet

TEXT = "the cat sat on the mat; ünd so 🐈\n" * 12
NET = minnet.transformer(16, 1, 2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "cats.txt"
    file.write_bytes(TEXT.encode())
    return file


@pytest.fixture(scope="module")
def run(path):
    options = {"epochs": 25, "optimizer": minnet.Adam(0.02), "validation": 0.1}
    return minnet.train(NET, minnet.read_text(path, 16), **options)


def test_windows_have_the_next_tokens_as_targets_and_validation_takes_the_end():
    data = minnet.sequences(np.arange(43, dtype=np.uint16), 4)
    assert (len(data), len(data.classes)) == (10, 43)
    assert [part.tolist() for part in data[1]] == [[4, 5, 6, 7], [5, 6, 7, 8]]
    assert minnet.split(data, 0.2)[1].indices.tolist() == [8, 9]
    assert minnet.split(minnet.split(data, 0.2)[0], 0.25)[1].indices.tolist() == [6, 7]
    assert minnet.split(data, 0.2)[0].of_tokens


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding, path, tmp_path):
    (other := tmp_path / "other.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert minnet.read_text(other, 16).fingerprint() == minnet.read_text(path, 16).fingerprint()


def test_a_model_learns_a_text_and_keeps_its_vocabulary(run, tmp_path):
    for model in (minnet.load(run.model.save(tmp_path)), pickle.loads(pickle.dumps(run.model))):
        assert model.generate("the cat s", 7, temperature=0) == "at on t"
    assert "validation" in str(run)
    assert run.report(tmp_path / "report.html").stat().st_size


def test_another_text_is_read_by_the_models_vocabulary(run, tmp_path):
    (other := tmp_path / "other.txt").write_text(TEXT[:17])
    tokens = [sorted(set(TEXT)).index(one) for one in TEXT[:17]]
    wanted = run.model.evaluate(minnet.sequences(tokens, 16))["loss"]
    for data in (other, minnet.read_text(other, 16)):
        assert run.model.evaluate(data)["loss"] == wanted
    other.write_text(TEXT.upper().replace("🐈", "").replace("Ü", ""))
    with pytest.raises(minnet.DataError, match="outside the model's vocabulary"):
        run.model.evaluate(minnet.read_text(other, 16))


def test_a_generation_plan_explains_its_caches(run):
    plan = run.model.plan("the", generate=4)
    assert "tokens so far" in plan.explain("1.0.body.1.attention.key_cache")


def test_weights_are_refused_for_other_characters_of_the_same_number(run, tmp_path):
    (other := tmp_path / "other.txt").write_bytes(TEXT.replace("c", "z").encode())
    with pytest.raises(minnet.DataError, match="another vocabulary"):
        minnet.build(NET, minnet.read_text(other, 16), weights=run.model)


def test_a_run_resumes_to_the_same_bits_even_on_shorter_windows(run, path, tmp_path):
    data = minnet.read_text(path, 8)
    minnet.train(run.model, data, epochs=1, checkpoint=tmp_path)
    resumed = minnet.train(run.model, data, epochs=2, checkpoint=tmp_path)
    assert len(resumed.usage) == 1
    assert_same_bits(resumed.model, minnet.train(run.model, data, epochs=2).model)
    assert_same_bits(resumed.model, minnet.load(tmp_path))


def test_a_tokenizer_goes_into_the_models_file(path, tmp_path):
    tokenizers = extra("tokenizers")
    words = {word: at for at, word in enumerate(dict.fromkeys(["?", *TEXT.split()]))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(file := tmp_path / "tokenizer.json")
    data = minnet.read_text(path, 6, tokenizer=file)
    assert data[0][0].tolist() == [words[word] for word in TEXT.split()[:6]]
    saved = minnet.build(NET, data).save(tmp_path)
    file.unlink()
    model = minnet.load(saved)
    tokens = model.generate([words["the"], words["cat"]], 5)
    assert model.generate("the cat", 5) == "".join(" " + list(words)[token] for token in tokens)
    with pytest.raises(minnet.DataError, match=r"no tokenizer\.json"):
        minnet.read_text(path, 6, tokenizer=path)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, p: minnet.sequences([1, 2, 7], 2, 7), "token 7 is outside the vocabulary"),
        (lambda m, p: minnet.sequences([1, -2, 3], 2), "token -2 is outside"),
        (lambda m, p: minnet.sequences([1.0, 2.0, 3.0], 2), "must be integers"),
        (lambda m, p: minnet.sequences([1, 2, 3], 0), "length must be"),
        (lambda m, p: minnet.read_text(p, len(TEXT)), f"one window needs {len(TEXT) + 1}"),
        (lambda m, p: minnet.read_text(p.parent / "none.txt"), "no file"),
        (lambda m, p: m.forward([[1, 99]]), "token 99 is outside"),
        (lambda m, p: m.forward([[1] * 17]), "17 tokens, and the model's length is 16"),
        (lambda m, p: m.evaluate(minnet.sequences([1, 2, 99], 2)), "token 99 is outside"),
        (lambda m, p: m.generate("the cat sat on the", 1), "prompt has 18 tokens"),
        (
            lambda m, p: minnet.plan(m, p, validation=0.2, monitor="val_mean_iou"),
            "none of this run",
        ),
        (lambda m, p: m.generate("", 1), "prompt has 0 tokens"),
        (lambda m, p: m.generate("Q", 1), "outside the model's vocabulary: 'Q'$"),
        (lambda m, p: m.generate("t", 1, temperature=-1), "temperature"),
        (lambda m, p: minnet.train(NET, (np.eye(4), [0, 1, 0, 1])), "read_text"),
    ],
)
def test_bad_input_is_named(call, words, run, path):
    with pytest.raises(minnet.MinnetError, match=words):
        call(run.model, path)


def test_text_is_not_held_to_the_limits_of_a_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("minnet.data.decoding.MAX_LINE", 10)
    (tmp_path / "a.txt").write_text("one long line " * 10)
    assert len(minnet.read_text(tmp_path / "a.txt", 10)) == 13
    assert "13 windows of 10 characters; a vocabulary of 7" in capsys.readouterr().err

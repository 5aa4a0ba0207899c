"""Several secrets at once, and a file of them that changes."""

import itertools

import pytest

import altkv
from altkv.transfer.control import secret
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.settings import parse_settings

OLD, NEW = "the old secret, 16+", "the new secret, 16+"
STEPS = [OLD, f"{OLD}\n{NEW}", f"{NEW}\n{OLD}", NEW]  # as in the manual


def accepts(verifier, prover):
    try:
        verifier.verify("it", prover.prove("fact"), "fact")
    except altkv.AltKVError:
        return False
    return True


def test_engines_that_are_one_step_of_a_rotation_apart_accept_each_other():
    steps = list(enumerate(Admission(text, None) for text in STEPS))
    for (i, one), (j, other) in itertools.product(steps, steps):
        assert (accepts(one, other) and accepts(other, one)) == (abs(i - j) <= 1), (i, j)


def test_ranks_connect_in_the_middle_of_a_rotation(pair, tmp_path):
    (path := tmp_path / "secret").write_text(STEPS[1])
    assert pair(sender={"secret": path}, receiver={"secret": STEPS[2]}).move()


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "\n  {} \n\n"])
def test_a_file_as_an_editor_saves_it(tmp_path, saved):
    (path := tmp_path / "secret").write_bytes(saved.format(OLD).encode())
    assert Admission(path, None).prove("fact") == Admission(OLD, None).prove("fact")


def test_a_file_is_followed_and_a_bad_one_changes_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(secret, "REREAD_SECONDS", 0)
    (path := tmp_path / "secret").write_text(OLD)
    following = Admission(path, None)
    path.write_text(NEW)
    assert not accepts(following, Admission(OLD, None))
    for spoil in (lambda: path.write_text(""), path.unlink):
        spoil()
        assert accepts(following, Admission(NEW, None))
        assert not accepts(following, Admission(None, None))
    assert caplog.text.count("keeps the secrets that it had") == 2


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (None, "No such file"),
        (b"\n", "at least 16"),
        (f"{OLD}\nhunter2".encode(), "at least 16"),
        (OLD.encode("utf-16"), "not UTF-8"),
        (f"{OLD}\n".encode() * 9, "the limit is 8"),
        (b"x" * 100_000, "the limit is 65536"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_and_not_quoted(tmp_path, content, match):
    path = tmp_path / "secret"
    if content:
        path.write_bytes(content)
    with pytest.raises(altkv.AltKVError, match=match) as refusal:
        Admission(path, None)
    assert str(path) in str(refusal.value)
    assert not any(text in str(refusal.value) for text in (OLD, "hunter2"))


def test_an_engine_takes_a_secret_or_a_file_but_not_both(tmp_path, monkeypatch):
    (path := tmp_path / "secret").write_text(OLD)
    monkeypatch.delenv("ALTKV_SECRET", raising=False)
    monkeypatch.setenv("ALTKV_SECRET_FILE", str(path))
    assert accepts(parse_settings({}, "config").admission(), Admission(OLD, None))
    with pytest.raises(altkv.AltKVError, match="not both"):
        parse_settings({"secret": NEW}, "config")

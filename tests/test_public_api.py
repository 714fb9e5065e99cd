"""What programs may rely on, as public_api.txt lists it. Names may be added, and never removed or renamed."""

import pytest
from promises import keys, offered, promised, python_names

import qc.compiler


def broken(now):
    return {topic: gone for topic, words in promised().items() if (gone := sorted({*words} - {*now.get(topic, ())}))}


def test_every_promised_name_is_still_offered():
    assert len(promised()) > 50
    assert broken(offered()) == {}


@pytest.mark.parametrize(
    ("function", "gone"),
    [
        (lambda script, *, model=None, more=1: None, None),
        (lambda script, model=None: None, None),
        (lambda script: None, ["model=None"]),
        (lambda script, *, model="": None, ["model=None"]),
        (lambda *, script, model=None: None, ["0:script"]),
        (lambda script, /, *, model=None: None, ["script"]),
        (lambda script, more, *, model=None: None, ["requires(script)"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_caught(monkeypatch, function, gone):
    monkeypatch.setitem(vars(qc.compiler), "check_script", function)
    assert broken(dict(python_names())).get("qc.compiler.check_script") == gone


def test_nested_keys_are_told_apart():
    assert list(keys({"a": [{"b": 1}], "b": {"c": None}})) == [".a", ".a[].b", ".b", ".b.c"]

"""What the manual tells users to import is public, and what is public is there."""

import importlib
import re
import sys

import pytest

import trainkeep
from tests.support.paths import ROOT

MODULES = ["diagnose", "formats", "manifest", "reliability", "storage", "verify"]


def test_the_manual_names_only_what_is_public():
    pages = [ROOT / "README.md", ROOT / "client/README.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages)
    named = set(re.findall(r"\b(trainkeep(?:\.[a-z]+)?)\.(\w+)\(", text))
    for module, names in re.findall(r"^from (trainkeep\S*) import (.*)", text, re.MULTILINE):
        named |= {(module, name) for name in names.split(", ")}

    assert ("trainkeep", "LightningCallback") in named
    assert [(m, name) for m, name in named if name not in importlib.import_module(m).__all__] == []


@pytest.mark.parametrize("name", ["trainkeep", *(f"trainkeep.{each}" for each in MODULES)])
def test_every_public_name_is_there(name):
    module = importlib.import_module(name)
    assert [each for each in module.__all__ if not hasattr(module, each)] == []


def test_a_callback_needs_its_framework_only_when_it_is_made(monkeypatch):
    monkeypatch.delitem(sys.modules, "trainkeep.integrations.transformers", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    callback = trainkeep.TransformersCallback

    with pytest.raises(ModuleNotFoundError, match="needs its framework.*transformers"):
        callback()

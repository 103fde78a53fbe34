import pytest

from tests.call_templates import Speaker, dressed, export_spacious


@pytest.fixture(scope="session")
def spacious_bundle(tmp_path_factory):
    return export_spacious(tmp_path_factory.mktemp("spacious_bundle"))


@pytest.fixture
def speaking(spacious_bundle, tmp_path_factory, monkeypatch):
    """Gives a `Speaker` with that template and those special tokens."""
    return lambda text, tokens="": Speaker(
        dressed(spacious_bundle, tmp_path_factory.mktemp("dressed"), text, tokens), monkeypatch
    )

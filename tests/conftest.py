import gc
import os
import shutil
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from hypothesis import settings

from lazyllm_export import export
from lazyllm_export.reranker.conversion import convert_reranker
from lazyllm_runtime import LLM
from lazyllm_runtime.backends.choice import open_backend
from tests.checkpoints import load_model, make_checkpoint
from tests.conversions import remember_conversions
from tests.hub import cached_hub
from tests.rerankers import make_cross_encoder
from tests.vision_checkpoints import load_with_processor, make_vision_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.freeze()  # Or every full collection walks all of torch and transformers.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unless a test is marked `network`, it and its fixtures find the Hub offline, and nothing cached from it."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("network"):
            cached_hub(patch, Path(__file__).with_name("no_hub_cache"), {})
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def conversions(tmp_path_factory, request):
    """Shared by xdist's workers, whose own folders lie in that of the run."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if hasattr(request.config, "workerinput") else own) / "conversions"
    folder.mkdir(exist_ok=True)
    remember_conversions(folder)


def pytest_configure(config):
    """Compiled kernels and timings go to this run's folder, not to the user's cache. xdist's workers inherit it."""
    if not hasattr(config, "workerinput"):
        folder = TemporaryDirectory(prefix="lazyllm-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["LAZYLLM_CACHE"] = folder.name


@pytest.fixture(scope="session")
def cache_folder():
    return Path(os.environ["LAZYLLM_CACHE"])


@pytest.fixture(scope="session")
def emulated_kernels(tmp_path_factory):
    from tests.plugins.emulation import build_library, emulated_launcher

    folder = tmp_path_factory.mktemp("kernels")
    return cache(lambda dtype: emulated_launcher(build_library(folder, dtype)))


@pytest.fixture(scope="session")
def engine_bundle(checkpoint, tmp_path_factory):
    """In float32, so that it can be held to the reference's tolerance."""
    folder = tmp_path_factory.mktemp("engine_bundle") / "engines"
    export(checkpoint, folder, target="tensorrt", dtype="float32")
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def model(checkpoint):
    return load_model(checkpoint)


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "engines"
    export(checkpoint, folder, target="onnxruntime")
    return folder


@pytest.fixture(scope="session")
def llm(bundle):
    return LLM(bundle, threads=1)


@pytest.fixture
def as_stored(monkeypatch):
    """Loads a bundle with a session for each graph, as lazyllm-diff does."""

    def load(folder):
        with monkeypatch.context() as patch:
            patch.setattr("lazyllm_runtime.model.open_backend", partial(open_backend, as_stored=True))
            return LLM(folder)

    return load


@pytest.fixture(scope="session")
def long_bundle(tmp_path_factory):
    """With a context that is worth calibrating."""
    folder = tmp_path_factory.mktemp("long_bundle")
    export(
        make_checkpoint(folder / "checkpoint", max_position_embeddings=1100), folder / "engines", target="onnxruntime"
    )
    return folder / "engines"


@pytest.fixture(scope="session")
def roomy_bundle(tmp_path_factory):
    """With room for six of tests/passages.py, at a token a byte."""
    folder = tmp_path_factory.mktemp("roomy_bundle")
    export(
        make_checkpoint(folder / "checkpoint", max_position_embeddings=2400), folder / "engines", target="onnxruntime"
    )
    return folder / "engines"


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return make_cross_encoder(tmp_path_factory.mktemp("cross_encoder") / "tiny-reranker")


@pytest.fixture(scope="session")
def reranker_files(cross_encoder):
    """For `store_reranker` to add to a copy of any bundle."""
    return convert_reranker(str(cross_encoder), threads=1)


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "engines")


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """By family."""

    @cache
    def made(family):
        folder = tmp_path_factory.mktemp(family)
        checkpoint, bundle = make_vision_checkpoint(folder / "model", family), folder / "engines"
        export(checkpoint, bundle, target="onnxruntime")
        model, processor = load_with_processor(checkpoint)
        return SimpleNamespace(checkpoint=checkpoint, bundle=bundle, model=model, processor=processor, llm=LLM(bundle))

    return made


@pytest.fixture
def vision_copy(vision, tmp_path):
    return shutil.copytree(vision("idefics3").bundle, tmp_path / "vision")

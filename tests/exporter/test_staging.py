import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from lazyllm_export import export
from lazyllm_export.staging import check_destination, staged
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.training.storage import store_addition


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_folder_in_use_needs_force(checkpoint, bundle_copy, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, message in (bundle_copy, "--force"), (tmp_path, "--force"), (tmp_path / "notes.txt", "not a folder"):
        with pytest.raises(LazyLLMError, match=message):
            export(checkpoint, out)
    assert contents(tmp_path) == before


def test_force_replaces_a_damaged_bundle_and_nothing_else(checkpoint, bundle_copy):
    (bundle_copy / "notes.txt").write_text("mine")
    (bundle_copy / "layer_01.1.onnx").write_text("also mine")
    (bundle_copy / "head.onnx").unlink()
    export(checkpoint, bundle_copy, target="onnxruntime", max_context=20, force=True)
    assert len(LLM(bundle_copy).generate([5] * 17, 9, "paper").token_ids) == 3
    listed = {stored.name for stored in Bundle(bundle_copy).manifest.files.values()}
    assert {path.name for path in bundle_copy.iterdir()} - listed == {"manifest.json", "notes.txt", "layer_01.1.onnx"}
    assert (bundle_copy / "layer_01.1.onnx").read_text() == "also mine"


def test_force_keeps_a_template_that_the_user_edited(bundle, bundle_copy, caplog):
    (bundle_copy / "chat_template.jinja").write_text("my own")
    republish(bundle, bundle_copy)
    assert (bundle_copy / "chat_template.jinja").read_text() == "my own"
    assert not (bundle_copy / "tokenizer.json").exists()
    assert "chat_template.jinja was edited" in caplog.text


def test_a_leftover_beside_the_folder_is_removed_too(bundle, tmp_path):
    (tmp_path / ".out.lazyllm-partial" / "bundle").mkdir(parents=True)
    (tmp_path / "out").mkdir()
    republish(bundle, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_exporting_into_the_checkpoint_keeps_it(checkpoint_copy):
    before = contents(checkpoint_copy)
    export(checkpoint_copy, checkpoint_copy, target="onnxruntime", force=True)
    assert before.items() <= contents(checkpoint_copy).items()
    assert LLM(checkpoint_copy).generate("abc", 2, "dense").finish_reason == "length"


def test_another_programs_manifest_is_never_replaced(checkpoint, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"name": "a web app"}))
    with pytest.raises(LazyLLMError, match="not a lazyllm-trt manifest"):
        export(checkpoint, tmp_path, force=True)


def republish(source, out):
    old = Bundle(source)
    with staged(out, force=True) as staging:
        for role in old.manifest.files:
            shutil.copy(old.path(role), staging.path(role))
        staging.publish(replace(old.manifest, files=staging.files()))


def test_our_own_unreadable_manifest_is_replaced(bundle, bundle_copy):
    (bundle_copy / "manifest.json").write_bytes((bundle / "manifest.json").read_bytes()[:100])
    republish(bundle, bundle_copy)
    Bundle(bundle_copy).verify_files("")


@pytest.mark.parametrize("renames", [0, 1, 9])
def test_an_interruption_while_publishing_changes_nothing(bundle, bundle_copy, monkeypatch, renames):
    before, rename, done = contents(bundle_copy), Path.rename, []

    def interrupted(path, target):
        Bundle(bundle_copy).verify_files("")  # A kill at this moment would leave the old bundle whole.
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(path, target))

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        republish(bundle, bundle_copy)
    assert contents(bundle_copy) == before


def killed_at(change, action, monkeypatch):
    """Runs `action` in a process that is killed just before it renames or removes a file for the nth time."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    changes = count()

    def fatal(function):
        def call(*arguments, **options):
            if next(changes) == change:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    try:
        for name in "rename", "replace", "unlink", "rmdir":
            monkeypatch.setattr(os, name, fatal(getattr(os, name)))
        action()
        os._exit(0)
    finally:
        os._exit(1)


def unlisted(folder):
    (bundle := Bundle(folder)).verify_files("")
    return {path.name for path in folder.iterdir()} - {stored.name for stored in bundle.manifest.files.values()}


SMALL = Path(__file__).parents[1] / "fixtures" / "w8a8"
WRITERS = {
    "export": lambda out: republish(SMALL, out),
    "training": lambda out: store_addition(Bundle(out), "streams", {"vectors": np.zeros(1, np.float32)}, {}),
}


@pytest.mark.parametrize(("first", "second"), [("export", "export"), ("training", "training"), ("training", "export")])
def test_whenever_a_writer_is_killed_the_next_removes_what_it_left(first, second, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    out = shutil.copytree(SMALL, tmp_path / "out")
    (out / "head.1.onnx").write_text("mine")
    WRITERS[first](out)
    for change in count():
        if not killed_at(change, lambda: WRITERS[first](out), monkeypatch):
            break
        assert "head.1.onnx" in unlisted(out)
        WRITERS[second](out)
        assert unlisted(out) == {"manifest.json", "head.1.onnx"}
    assert change > 5


def test_a_killed_export_into_an_empty_folder_needs_no_force_unless_a_file_has_changed(tmp_path, monkeypatch):
    assert killed_at(6, lambda: republish(SMALL, tmp_path), monkeypatch)
    edited, *others = sorted(tmp_path.glob("[!.]*"))
    assert others
    check_destination(tmp_path, force=False)
    edited.write_text("mine now")
    with pytest.raises(LazyLLMError, match="not empty"):
        check_destination(tmp_path, force=False)
    republish(SMALL, tmp_path)
    assert unlisted(tmp_path) == {"manifest.json", edited.name}


def test_a_full_disk_changes_nothing(checkpoint, bundle_copy, monkeypatch):
    def no_space(*arguments, **options):
        raise OSError(28, "No space left on device")

    before = contents(bundle_copy.parent)
    monkeypatch.setattr(Path, "write_text", no_space)
    monkeypatch.setattr(Path, "write_bytes", no_space)
    for out in bundle_copy, bundle_copy.with_name("new"):
        with pytest.raises(LazyLLMError, match="No space left"):
            export(checkpoint, out, force=True)
    assert contents(bundle_copy.parent) == before


def test_two_exports_cannot_share_a_folder(tmp_path):
    with (
        staged(tmp_path / "out", False),
        pytest.raises(LazyLLMError, match="another export"),
        staged(tmp_path / "out", False),
    ):
        pass


KILLED_EXPORT = """
import os, signal, sys
from lazyllm_export import export
export(*sys.argv[1:], progress=lambda step, *_: step == "Layer 3" and os.kill(os.getpid(), signal.SIGKILL))
"""


def test_a_killed_export_leaves_no_bundle_and_the_next_cleans_up(checkpoint, bundle, tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_EXPORT, checkpoint, tmp_path / "out"])
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("manifest.json"))
    republish(bundle, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]

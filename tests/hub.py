"""A Hub cache on disk, with the network switched off."""

import hashlib
import shutil

from huggingface_hub import constants


def cached_hub(monkeypatch, cache, repositories):
    """Laid out as the client does it: snapshots of links to blobs. Commands that are started later see it too."""
    for hub_id, folder in repositories.items():
        root, commit = cache / f"models--{hub_id.replace('/', '--')}", hashlib.sha1(hub_id.encode()).hexdigest()
        for part in "refs", "blobs", f"snapshots/{commit}":
            (root / part).mkdir(parents=True)
        (root / "refs" / "main").write_text(commit)
        for path in folder.iterdir():
            blob = shutil.copy(path, root / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest())
            (root / "snapshots" / commit / path.name).symlink_to(blob)
    for name, value in ("HF_HUB_CACHE", str(cache)), ("HF_HUB_OFFLINE", True):
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))

"""Put fitted policies and their reranker in a bundle. One rename of its manifest stores them all or none."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME, Manifest, StoredPolicy
from lazyllm_runtime.bundle.reranker_files import BundleWithReranker, write_with_reranker
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.pruning.policy import policy_to_json
from lazyllm_runtime.pruning.policy_names import named_policy
from lazyllm_runtime.writing import locked, replace_text
from lazyllm_tools.calibration.search import Fit, Measured


def require_writable(bundle: Bundle) -> None:
    if not os.access(bundle.folder, os.W_OK):
        raise LazyLLMError(f"{bundle.folder} is read-only, so nothing can be stored in it")


def store(bundle: Bundle, fits: Mapping[str, Fit], fitted_to: str, saw_images: bool = False) -> Manifest:
    """With the reranker that `bundle` was given, if any. Returns the new manifest."""
    stored = {
        name: StoredPolicy(
            policy_to_json(fit.policy) | ({"images": fit.policy.images} if saw_images else {}),
            {
                "fitted_to": fitted_to,
                "held_out": [asdict(row) for row in fit.held_out],
                "note": fit.note,
                "warnings": fit.warnings,
                "reranker": _reranker_name(bundle.manifest),
            },
        )
        for name, fit in fits.items()
    }
    with locked(bundle.folder):
        current = Bundle(bundle.folder).manifest  # Another calibration may have stored a policy meanwhile.
        if current.files_without_reranker != bundle.manifest.files_without_reranker:
            raise LazyLLMError(f"the bundle in {bundle.folder} was replaced during calibration; run it again")
        changed = replace(current, policies=current.policies | stored)
        if isinstance(bundle, BundleWithReranker) and not (bundle.is_default and current.has_chosen_reranker):
            write_with_reranker(bundle.folder, changed, bundle.reranker)
        else:
            replace_text(bundle.folder / MANIFEST_NAME, changed.to_json())
        return Bundle(bundle.folder).manifest


def had_another_reranker(name: str, manifest: Manifest) -> bool:
    """Whether this policy was fitted before the bundle's reranker was added, replaced or removed."""
    return manifest.policies[name].measured.get("reranker") != _reranker_name(manifest)


def _reranker_name(manifest: Manifest) -> str | None:
    return manifest.reranker.name if manifest.reranker else None


def stored_fit(name: str, manifest: Manifest) -> Fit:
    """Earlier releases recorded other fields, such as speed-ups that a busy machine skewed, and those are left out."""
    measured, rows = manifest.policies[name].measured, []
    with suppress(TypeError, AttributeError):
        names = [each.name for each in fields(Measured)]
        rows = [Measured(**{key: row[key] for key in names if key in row}) for row in measured.get("held_out", [])]
    return Fit(named_policy(name, manifest), rows, str(measured.get("note", "")), measured.get("warnings") or [])

"""lazyllm-serve"""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.hub import find_bundle
from lazyllm_runtime.engine.settings import (
    DEFAULT_MAX_SEQUENCES,
    DEFAULT_PREFIX_CACHE_DIR_MB,
    MOST_SEQUENCES,
    EngineSettings,
)
from lazyllm_runtime.errors import LazyLLMError, needing_extra, require_number
from lazyllm_runtime.loaded_bundle import logger
from lazyllm_runtime.pruning.policy_names import DEFAULT, UNCALIBRATED, resolve_policy, stored_default
from lazyllm_runtime.server.settings import LogLevel, Settings, default_prefix_cache_mb
from lazyllm_tools.command_line import (
    BackendOption,
    BundleOrHubArgument,
    DeviceOption,
    KvCacheDtypeOption,
    SpecialTokensOption,
    ThreadsOption,
    run_command,
)

_KEY_VARIABLE = "LAZYLLM_API_KEY"


def serve_bundle(
    folder: BundleOrHubArgument,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, Option(help=f"Clients must send it. Default: ${_KEY_VARIABLE}, which ps does not show.")
    ] = None,
    model_name: Annotated[str | None, Option(help="What clients call the model. Default: its source.")] = None,
    policy: Annotated[str | None, Option(help="For requests that name none. Default: the bundle's.")] = None,
    max_queue: Annotated[int, Option(min=0, max=10_000, help="Requests that may wait to run. More get a 429.")] = 16,
    max_body_mb: Annotated[
        float | None, Option(min=0.001, max=1024, help="A larger request gets a 413. Default: 4, or 32 with images.")
    ] = None,
    prefix_cache_mb: Annotated[
        float | None, Option(min=0, help="0 turns reuse off. Default: two full contexts, up to 2048.")
    ] = None,
    replicas: Annotated[int | None, Option(min=1, help="Run this many copies on Ray Serve.")] = None,
    backend: BackendOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    max_sequences: Annotated[
        int, Option(min=1, max=MOST_SEQUENCES, help="Requests that run at once.")
    ] = DEFAULT_MAX_SEQUENCES,
    kv_cache_mb: Annotated[
        float | None,
        Option(help="Memory for their caches. Default: 4096, or most of a GPU's free memory; at least one context."),
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="End every answer at this many tokens, whatever the request asks for.")
    ] = None,
    special_tokens_in_messages: SpecialTokensOption = False,
    cors_origin: Annotated[
        list[str] | None, Option(help="Let pages from this origin call the server; * for any. May be repeated.")
    ] = None,
    documents_cache: Annotated[
        Path | None, Option(help="A file from lazyllm-answer --write-cache, for requests whose documents it holds.")
    ] = None,
    documents_cache_mb: Annotated[float, Option(min=0, help="Memory for the caches of other documents.")] = 1024,
    prefix_cache_dir: Annotated[
        str | None,
        Option(metavar="DIR", help="Keep prefixes here too, so that they outlive a restart. The files reveal prompts."),
    ] = None,
    prefix_cache_dir_mb: Annotated[float, Option(help="The most that they may take.")] = DEFAULT_PREFIX_CACHE_DIR_MB,
    audit: Annotated[
        float, Option(metavar="SHARE", help="Check this share of pruned requests against dense, in idle time.")
    ] = 0,
    audit_file: Annotated[
        Path | None,
        Option(help="Append each audit here, for lazyllm-calibrate --recall. It stores the prompts and the answers."),
    ] = None,
    log_level: Annotated[
        LogLevel, Option(case_sensitive=False, help="info gives a line for each request, and debug for probes too.")
    ] = LogLevel.INFO,
    kv_cache_dtype: KvCacheDtypeOption = "auto",
) -> None:
    """Serve a bundle over OpenAI's HTTP interface."""
    log_level.apply()
    if not 0 <= audit <= 1:
        raise LazyLLMError(f"--audit is a share from 0 to 1, such as 0.02, not {audit}")
    if audit_file and not audit:
        raise LazyLLMError("--audit-file needs an --audit above 0")
    folder = find_bundle(folder)
    manifest = Bundle(folder).manifest
    if not host.strip():
        raise LazyLLMError("--host is empty; give 127.0.0.1, or 0.0.0.0 to let other machines connect")
    if policy is None and DEFAULT not in manifest.policies:
        logger.warning(UNCALIBRATED)
    if prefix_cache_mb is None:
        prefix_cache_mb = default_prefix_cache_mb(manifest)
    if max_body_mb is None:
        max_body_mb = 32 if manifest.vision else 4
    settings = Settings(
        folder.absolute(),
        model_name or manifest.source,
        stored_default(manifest) if policy is None else resolve_policy(policy, manifest),
        _checked_key(os.environ.get(_KEY_VARIABLE) if api_key is None else api_key),
        max_queue,
        int(require_number("--max-body-mb", max_body_mb) * 2**20),
        max_new_tokens,
        EngineSettings(
            backend,
            device,
            threads,
            prefix_cache_mb,
            kv_cache_mb,
            max_sequences,
            special_tokens_in_messages,
            documents_cache_mb,
            documents_cache and documents_cache.absolute(),
            prefix_cache_dir and Path(prefix_cache_dir).absolute(),
            prefix_cache_dir_mb,
            kv_cache_dtype=kv_cache_dtype,
        ),
        tuple(map(_checked_origin, cors_origin or ())),
        audit,
        audit_file and audit_file.absolute(),
        log_level,
    )

    def announce(port: int) -> None:
        address = f"[{host}]" if ":" in host else host
        if settings.audit_file:
            logger.warning("%s stores the prompts and answers of audited requests", settings.audit_file)
        print(f"Serving {settings.model_name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)

    if replicas is None:
        with needing_extra("serve"):
            from lazyllm_runtime.server import standalone
        standalone.serve(settings, host, port, announce)
    else:
        with needing_extra("ray"):
            from lazyllm_runtime.server import replicated
        replicated.serve(settings, host, port, announce, replicas)


def _checked_key(key: str | None) -> str | None:
    """An empty one is usually a variable that was never set, and must not leave the server open."""
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise LazyLLMError(f"the API key (--api-key or {_KEY_VARIABLE}) is empty, or has a space or a non-ASCII letter")
    return key


def _checked_origin(origin: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s]+", plain := origin.strip().removesuffix("/").lower()):
        raise LazyLLMError(f"--cors-origin takes * or an origin such as https://example.com, not {origin!r}")
    return plain


def main() -> None:
    run_command(serve_bundle, "lazyllm-serve engines/ --port 8000")

"""A model's tokenizer files, from a folder, the hub or the hub's cache. All I/O of this package is here."""

import errno
import json
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TypeVar

from scorer.prompts.settings import Json, ModelError

logger = logging.getLogger(__name__)
_T = TypeVar("_T")

NAMED_TEMPLATES = "additional_chat_templates"
_NAMES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{NAMED_TEMPLATES}/tool_use.jinja",
    "params.json",
)
_MISTRAL_TYPES = (b'"mistral', b'"ministral', b'"mixtral', b'"pixtral', b'"voxtral')
_MAX_TOKENIZER_MIB = 128
_MAX_TEMPLATE_MIB = 4
FIRST_ANSWER_SECONDS = 8.0
DOWNLOAD_SECONDS = 60.0


@dataclass(frozen=True)
class ModelFiles:
    source: str
    data: Mapping[str, bytes]
    """The files that exist, by name."""
    mistral_tokenizer: Path | None = None
    """The tokenizer in Mistral's own format, if vLLM would choose it."""


def read_model(source: str, revision: str | None, wants_mistral: bool = False) -> ModelFiles:
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (it never raises)
    try:
        if folder.is_dir():
            paths = _folder_paths(folder, wants_mistral)
        elif folder.exists() or source.startswith(("/", ".", "~")) or source.count("/") > 1:
            raise ModelError(
                f"{source} is not a folder. Set `tokenizer` to a hub id, or a folder with tokenizer.json"
            )
        else:
            paths = _hub_paths(source, revision, wants_mistral)
        for name, path in paths.items():
            checked_file(path, _MAX_TEMPLATE_MIB if name.endswith(".jinja") else _MAX_TOKENIZER_MIB)
        mistral = next((paths.pop(name) for name in list(paths) if _is_mistral_tokenizer(name)), None)
        return ModelFiles(source, {name: path.read_bytes() for name, path in paths.items()}, mistral)
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error}. Check `tokenizer` and its permissions") from error


def checked_file(path: str | Path, max_mib: int) -> Path:
    """Raises OSError for what is unsafe to read: a pipe may block for ever, and a device may never end."""
    found = Path(path).stat()
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if found.st_size > max_mib << 20:
        raise OSError(errno.EFBIG, f"Larger than {max_mib} MiB", str(path))
    return Path(path)


def json_file(files: Mapping[str, bytes], name: str) -> Json:
    """A file that does not exist counts as an empty object."""
    try:
        value = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise ModelError(f"{name} is not valid JSON: {error}. Get a fresh copy of it") from error
    if not isinstance(value, dict):
        raise ModelError(f"{name} is not a JSON object. Get a fresh copy of it")
    return value


def read_template(setting: str) -> str:
    """Like vLLM's `--chat-template`, the setting names a file if there is one, and else is the template."""
    try:
        return checked_file(Path(setting).expanduser(), _MAX_TEMPLATE_MIB).read_text(encoding="utf-8")
    except (OSError, ValueError, RuntimeError) as error:
        if any(char in setting for char in "{}\n"):
            return setting
        raise ModelError(
            f"cannot read the chat template {setting}: {error}. "
            "Set `chat_template` to the file that vLLM's --chat-template names"
        ) from error


def _is_mistral_tokenizer(name: str) -> bool:
    return name == "tekken.json" or name.startswith("tokenizer.model.v")


def _choose_mistral_tokenizer(listing: Iterable[str], is_wanted: bool) -> str | None:
    """vLLM takes Mistral's own tokenizer if Mistral's own weights stand beside it.

    We also take it where there is no other, as in a folder to which only the tokenizer was copied.
    """
    names = list(listing)
    has_weights = any(fnmatchcase(name, "consolidated*.safetensors") for name in names)
    if not (is_wanted or has_weights or "tokenizer.json" not in names):
        return None
    return (
        "tekken.json" if "tekken.json" in names else max(filter(_is_mistral_tokenizer, names), default=None)
    )


def _folder_paths(folder: Path, wants_mistral: bool) -> dict[str, Path]:
    paths = {name: folder / name for name in _NAMES if (folder / name).is_file()}
    paths |= {f"{NAMED_TEMPLATES}/{p.name}": p for p in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
    if name := _choose_mistral_tokenizer((path.name for path in folder.glob("*")), wants_mistral):
        paths[name] = folder / name
    return paths


def _hub_paths(repo: str, revision: str | None, wants_mistral: bool) -> dict[str, Path]:
    from huggingface_hub import constants

    cached = _cached_paths(repo, revision, wants_mistral)
    if cached and constants.HF_HUB_OFFLINE:
        return cached
    try:
        return _download(repo, revision, wants_mistral, FIRST_ANSWER_SECONDS if cached else DOWNLOAD_SECONDS)
    except Exception as error:
        if not cached:
            raise ModelError(_explain(error, repo, revision)) from error
        logger.warning("The hub did not serve %s (%s): using the cached files", repo, type(error).__name__)
        return cached


def _cached_paths(repo: str, revision: str | None, wants_mistral: bool) -> dict[str, Path] | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = {name: try_to_load_from_cache(repo, name, revision=revision) for name in _NAMES}
    except ValueError:
        return None
    paths = {name: Path(path) for name, path in found.items() if isinstance(path, str)}
    if not paths:
        return None
    # The cache holds no weights, but Mistral's own always come with params.json.
    snapshot = next(iter(paths.values())).parent
    listing = (path.name for path in snapshot.glob("*"))
    if name := _choose_mistral_tokenizer(listing, wants_mistral or "params.json" in paths):
        return paths | {name: snapshot / name}
    # The cache also records that a file does not exist. None means that it was never asked for.
    return paths if None not in (found["tokenizer.json"], found["tokenizer_config.json"]) else None


def _download(repo: str, revision: str | None, wants_mistral: bool, seconds: float) -> dict[str, Path]:
    from huggingface_hub import list_repo_files

    start = partial(in_background, _download_file, repo, revision)
    # One small file first, so that a silent hub is told apart from a slow download.
    found = {_NAMES[0]: start(_NAMES[0]).result(FIRST_ANSWER_SECONDS)}
    deadline = time.monotonic() + seconds
    downloads = {name: start(name) for name in _NAMES[1:]}
    found |= {name: download.result(deadline - time.monotonic()) for name, download in downloads.items()}
    paths = {name: path for name, path in found.items() if path is not None}
    if not paths:
        raise LookupError(repo)
    config = paths["config.json"].read_bytes() if "config.json" in paths else b""
    if wants_mistral or "params.json" in paths or any(kind in config for kind in _MISTRAL_TYPES):
        listing = in_background(partial(list_repo_files, repo, revision=revision))
        try:
            name = _choose_mistral_tokenizer(listing.result(FIRST_ANSWER_SECONDS), wants_mistral)
        except Exception:
            # Some mirrors list no files. Mistral's own weights always come with params.json.
            name = "tekken.json" if wants_mistral or "params.json" in paths else None
        if name and (path := start(name).result(max(deadline - time.monotonic(), FIRST_ANSWER_SECONDS))):
            paths[name] = path
    return paths


def _download_file(repo: str, revision: str | None, name: str) -> Path | None:
    """Returns None if the repository has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # Mirrors answer a bare 404, without the header that tells a missing file from a missing model.
        if _status(error.__cause__) == 404:
            return None
        raise


def in_background(call: Callable[..., _T], *arguments: object) -> Future[_T]:
    """Run it on a daemon thread. The hub's client cannot be cancelled, and its timeouts may be very long."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return outcome


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    folder = "set `tokenizer` to a folder that holds tokenizer.json"
    if constants.HF_HUB_OFFLINE:
        return f"{repo} is not in the hub cache, and HF_HUB_OFFLINE is set. Unset it, or {folder}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision or 'main'}. Set `revision` as vLLM's --tokenizer-revision"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on the hub and set HF_TOKEN, or {folder}"
    if (
        (_status(error) or _status(error.__cause__)) in (401, 403, 404)
        or isinstance(error, errors.HFValidationError)
        or type(error) is LookupError
    ):
        return (
            f"{repo} is neither a folder nor a model that the hub will serve. "
            f"Check the hub id and `revision`, set HF_TOKEN if it is private, or {folder}"
        )
    cause = "no answer in time" if isinstance(error, TimeoutError) else repr(error.__cause__ or error)
    return (
        f"cannot get {repo} from the hub ({cause}), and it is not in the cache. "
        f"Check the network and HF_ENDPOINT, or {folder}"
    )


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)

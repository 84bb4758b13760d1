"""A model's tokenizer files, from a folder, the hub or the hub's cache. All I/O of this package is here."""

import logging
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from scorer.prompts.settings import ModelError

logger = logging.getLogger(__name__)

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
)
FIRST_ANSWER_SECONDS = 8.0
DOWNLOAD_SECONDS = 60.0


def read_files(source: str, revision: str | None) -> dict[str, bytes]:
    """The files that exist, by name."""
    folder = Path(source).expanduser()
    try:
        if folder.is_dir():
            paths = {name: folder / name for name in _NAMES if (folder / name).is_file()}
            paths |= {f"{NAMED_TEMPLATES}/{p.name}": p for p in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
        elif folder.exists() or source.startswith(("/", ".", "~")) or source.count("/") > 1:
            raise ModelError(
                f"{source} is not a folder. Set `tokenizer` to a hub id, or a folder with tokenizer.json"
            )
        else:
            paths = _hub_paths(source, revision)
        return {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error}. Check `tokenizer` and its permissions") from error


def read_template(setting: str) -> str:
    """As vLLM reads `--chat-template`: a file if there is one, else the text itself."""
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError, RuntimeError) as error:
        if any(char in setting for char in "{}\n"):
            return setting
        raise ModelError(
            f"cannot read the chat template {setting}: {error}. "
            "Set `chat_template` to the file that vLLM's --chat-template names"
        ) from error


def _hub_paths(repo: str, revision: str | None) -> dict[str, Path]:
    cached = _cached_paths(repo, revision)
    try:
        return _download(repo, revision, FIRST_ANSWER_SECONDS if cached else DOWNLOAD_SECONDS)
    except Exception as error:
        if not cached:
            raise ModelError(_explain(error, repo, revision)) from error
        logger.warning("The hub did not serve %s (%s): using the cached files", repo, type(error).__name__)
        return cached


def _cached_paths(repo: str, revision: str | None) -> dict[str, Path] | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = {name: try_to_load_from_cache(repo, name, revision=revision) for name in _NAMES}
    except ValueError:
        return None
    paths = {name: Path(path) for name, path in found.items() if isinstance(path, str)}
    # The cache also records that a file does not exist. None means that it was never asked for.
    return paths if "tokenizer.json" in paths and found["tokenizer_config.json"] is not None else None


def _download(repo: str, revision: str | None, seconds: float) -> dict[str, Path]:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE and (cached := _cached_paths(repo, revision)):
        return cached
    # One small file first, so that a silent hub is told apart from a slow download.
    paths = {_NAMES[0]: _start_download(repo, _NAMES[0], revision).result(FIRST_ANSWER_SECONDS)}
    deadline = time.monotonic() + seconds
    downloads = {name: _start_download(repo, name, revision) for name in _NAMES[1:]}
    paths |= {name: download.result(deadline - time.monotonic()) for name, download in downloads.items()}
    if not any(paths.values()):
        raise LookupError(repo)
    return {name: path for name, path in paths.items() if path is not None}


def _start_download(repo: str, name: str, revision: str | None) -> Future[Path | None]:
    """On a daemon thread: the client's timeouts come from the environment, and it cannot be cancelled."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    outcome: Future[Path | None] = Future()

    def download() -> None:
        try:
            outcome.set_result(Path(hf_hub_download(repo, name, revision=revision)))
        except RemoteEntryNotFoundError:
            outcome.set_result(None)
        except Exception as error:
            # Mirrors answer a bare 404, without the header that tells a missing file from a missing model.
            if isinstance(error, LocalEntryNotFoundError) and _status(error.__cause__) == 404:
                outcome.set_result(None)
            else:
                outcome.set_exception(error)

    threading.Thread(target=download, name="hub-download", daemon=True).start()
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

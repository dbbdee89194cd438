"""Uploads to the Hugging Face Hub, and the messages for its errors.

Importing the Hub's HTTP client takes longer than translating a line, so each function imports it when it is called.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import PostNormError

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

CARD_FILE = "README.md"
MODEL_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "target_tokenizer.json",
    "tokenizer_config.json",
    "recipe.yaml",
)
LICENSE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
LOGIN_HINT = "Log in with `hf auth login`, or pass a token that has access."
ERROR_CODE_HINTS = {
    "GatedRepo": f"The repository is gated: request access on its page. {LOGIN_HINT}",
    "RepoNotFound": f"The repository does not exist, or it is private. {LOGIN_HINT}",
    "RevisionNotFound": "The repository has no such branch, tag or commit. Check the revision.",
}
STATUS_HINTS = {401: LOGIN_HINT, 403: "Check the token's permissions.", 429: "Try again later."}


@contextmanager
def wrap_hub_errors(repo_id: str) -> Iterator[None]:
    """Raise PostNormError with the Hub's own reason. The client libraries report a 403 as a failed connection."""
    try:
        yield
    except PostNormError:
        raise
    except Exception as error:
        if (reason := describe_hub_error(error)) is None:
            raise
        raise PostNormError(f"{repo_id}: {reason}") from error


def describe_hub_error(error: BaseException | None) -> str | None:
    """Describe the first HTTP or connection failure in the chain of causes, if there is one."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError, OfflineModeIsEnabled

    while error is not None:
        if isinstance(error, HfHubHTTPError):
            response = error.response
            status = f"HTTP {response.status_code} {response.reason_phrase}"
            error_code = response.headers.get("X-Error-Code", "")
            hint = ERROR_CODE_HINTS.get(error_code) or STATUS_HINTS.get(response.status_code)
            details = f": {' '.join(error.server_message.split()).rstrip('.')}" if error.server_message else ""
            return f"the Hub refused the request ({status}{details}). {hint or ''}".rstrip()
        if isinstance(error, HTTPError | OfflineModeIsEnabled):
            return f"could not connect to the Hub ({error})"
        if isinstance(error, HFValidationError):
            return f"not a valid Hub repository id ({error})"
        error = error.__cause__ or error.__context__
    return None


def create_repository(
    repo_id: str, *, private: bool | None = None, token: str | None = None, repo_type: str = "model"
) -> str:
    """Create the repository unless it exists, and return its full id. With `private`, refuse one that is public."""
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    with wrap_hub_errors(repo_id):
        repo_id = api.create_repo(repo_id, private=private, repo_type=repo_type, exist_ok=True).repo_id
        if private and not api.repo_info(repo_id, repo_type=repo_type).private:
            raise PostNormError(
                f"a private repository was requested, but {repo_id} exists and is public. Nothing was uploaded. "
                "Make it private in its settings on the Hub, or choose another name."
            )
    return repo_id


def find_file(
    path_or_repo_id: str | Path, file_name: str, revision: str | None = None, token: str | None = None
) -> Path | None:
    """Return the local path of a file in a model directory or a Hub repository, or None if there is no such file."""
    if (directory := Path(path_or_repo_id).expanduser()).is_dir():
        return directory / file_name if (directory / file_name).is_file() else None
    from huggingface_hub import hf_hub_download, is_offline_mode
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    with wrap_hub_errors(str(path_or_repo_id)):
        try:
            return Path(hf_hub_download(str(path_or_repo_id), file_name, revision=revision, token=token))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError:
            if is_offline_mode():
                return None
            raise


def is_model_file(file_name: str) -> bool:
    """Whether a file belongs to the model, unlike a corpus, a log or a script that is in the same directory."""
    return any(fnmatch(file_name, pattern) for pattern in MODEL_FILE_PATTERNS)


def list_upload_paths(directory: Path) -> list[Path]:
    """List the model's files, its licence, and the Python files that its saved code imports."""
    paths = {path for path in directory.iterdir() if is_model_file(path.name) or path.name in LICENSE_FILES}
    pending = list(directory.glob("*_postnorm.py"))
    while pending:
        if (path := pending.pop()) not in paths and path.is_file():
            paths.add(path)
            lines = map(str.split, path.read_text(encoding="utf-8").splitlines())
            modules = [words[1] for words in lines if words[:1] == ["from"] and words[2:3] == ["import"]]
            pending += [directory / f"{module[1:]}.py" for module in modules if module.startswith(".")]
    return sorted(paths)


def push_directory(
    directory: Path,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    license: str | None = None,
    commit_message: str | None = None,
    **commit_options: Any,
) -> "CommitInfo":
    """Upload a model directory in one commit. Its card is merged with the one in the repository."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    from .cards.document import Card

    api, repo_id = HfApi(token=token), create_repository(repo_id, private=private, token=token)
    with wrap_hub_errors(repo_id):
        if revision is not None and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        remote_names = api.list_repo_files(repo_id, revision=revision)
        contents: dict[str, Path | bytes] = {
            path.name: path
            for path in list_upload_paths(directory)
            if path.name not in LICENSE_FILES or path.name not in remote_names  # the owner may have edited it
        }
        if (directory / CARD_FILE).is_file():
            card = Card.load(directory / CARD_FILE).rename_model(repo_id)
            if CARD_FILE in remote_names:
                card = card.merge_edits(Card.load(find_file(repo_id, CARD_FILE, revision, token)))
            contents[CARD_FILE] = card.replace_license(license).format_markdown().encode()
        # A previous model's target tokenizer, recipe or weights would be loaded as this model's.
        stale_names = [name for name in remote_names if is_model_file(name) and name not in contents]
        operations: list[Any] = [
            *(CommitOperationDelete(name) for name in stale_names),
            *(CommitOperationAdd(name, content) for name, content in contents.items()),
        ]
        message = commit_message or "Upload model"
        return api.create_commit(repo_id, operations, commit_message=message, revision=revision, **commit_options)


def push_model(model: Any, tokenizer: Any, origin: dict[str, Any] | None, repo_id: str, **options: Any) -> "CommitInfo":
    """Upload a loaded model, with the card, recipe and licence of the directory or repository that `origin` names."""
    from .cards.rendering import build_card

    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        # An adapter's card is PEFT's template, which describes the adapter and holds the base model's local path.
        if origin is not None and not Path(origin["path_or_repo_id"], "adapter_config.json").exists():
            token = origin.get("token") or options.get("token")
            for file_name in (CARD_FILE, "recipe.yaml", *LICENSE_FILES):
                if path := find_file(origin["path_or_repo_id"], file_name, origin.get("revision"), token):
                    shutil.copyfile(path, Path(directory, file_name))
        if not Path(directory, CARD_FILE).exists():
            build_card(model, tokenizer).save(Path(directory, CARD_FILE))
        return push_directory(Path(directory), repo_id, **options)

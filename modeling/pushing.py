"""`private=True` for transformers' own upload methods, which ignore it when the repository already exists."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi


class PrivatePushMixin:
    """Goes before the transformers class in the list of bases."""

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """transformers' `push_to_hub`. With `private=True` it refuses a repository that is public."""
        require_private_repository(repo_id, options)
        return super().push_to_hub(repo_id, **options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | Path, *args: Any, **options: Any) -> Any:
        """transformers' `save_pretrained`. With `push_to_hub=True, private=True` it refuses a public repository."""
        if options.get("push_to_hub"):
            require_private_repository(options.get("repo_id") or Path(save_directory).name, options)
        return super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]


def require_private_repository(repo_id: str, options: dict[str, Any]) -> None:
    if options.get("private"):
        api = HfApi(token=options.get("token"))
        if not api.repo_info(api.create_repo(repo_id, private=True, exist_ok=True).repo_id).private:
            raise ValueError(f"private=True, but {repo_id} exists and is public. Nothing was uploaded.")

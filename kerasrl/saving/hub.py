"""Agents on the Hugging Face Hub, as Keras lays models out there: a `.keras` file unpacked, and a model card."""

import contextlib
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kerasrl import _checks
from kerasrl.saving import staging
from kerasrl.saving.container import DATA_MEMBER

_REPOSITORY = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)/?")
_WEIGHTS, _README = "model.weights.h5", "README.md"
_MEMBERS = ("config.json", "metadata.json", _WEIGHTS, "assets/*")
_CARD = """---
library_name: keras
pipeline_tag: reinforcement-learning
tags:
- kerasrl
- reinforcement-learning
---

A reinforcement-learning agent, trained with kerasrl.

```python
import kerasrl

agent = kerasrl.load_agent("hf://{repository}")
```

Its details:

{facts}
"""


def repository_of(path: str) -> str | None:
    """The name in "hf://user/name". A longer path is a file in a repository, which fsspec handles."""
    found = _REPOSITORY.fullmatch(path)
    return found[1] if found else None


def is_on_hub(path: str) -> bool:
    return any(part.startswith("hf://") for part in path.split("::"))


def upload(
    repository: str,
    write: Callable[[str], None],
    require_writable: Callable[[Callable[[str], bool]], None],
    facts: Mapping[str, object],
    private: bool | None,
) -> None:
    """As one commit.

    Args:
        write: Makes a `.keras` file at a path.
        require_writable: Raises if the agent must not replace another, given a function that says if one is there.
    """
    hub = _checks.require("huggingface_hub", "hub", "Saving to the Hugging Face Hub")
    client = hub.HfApi(library_name="kerasrl")
    with staging.folder() as stage:
        write(str(stage / "agent.keras"))
        with zipfile.ZipFile(stage / "agent.keras") as archive:
            archive.extractall(stage / "repository")
        # Only `create_repo` finds the owner of a name that leaves it out.
        may_differ = private is not None and ("/" not in repository or client.repo_exists(repository))
        repository = client.create_repo(repository, private=private is not False, exist_ok=True).repo_id
        if may_differ and client.repo_info(repository).private != private:
            raise ValueError(
                f"hf://{repository} exists and is {'public' if private else 'private'}, so nothing was uploaded. "
                "Change that in its settings on the hub, or leave `private` out."
            )
        require_writable(lambda _: client.file_exists(repository, _WEIGHTS))
        if not client.file_exists(repository, _README) or _is_our_card(_download(hub, repository, [_README], stage)):
            # Indented, so that Markdown shows a user's names as text.
            lines = "\n".join(f"    {name}: {' '.join(str(value).split())}" for name, value in facts.items())
            (stage / "repository" / _README).write_text(_CARD.format(repository=repository, facts=lines), "utf-8")
        client.upload_folder(
            repo_id=repository,
            folder_path=str(stage / "repository"),
            commit_message="Save an agent with kerasrl",
            # An earlier agent's replay.
            delete_patterns=DATA_MEMBER,
        )


@contextlib.contextmanager
def downloaded(repository: str) -> Iterator[str]:
    """The path of a `.keras` file."""
    hub = _checks.require("huggingface_hub", "hub", "Loading from the Hugging Face Hub")
    with staging.folder() as stage:
        folder = _download(hub, repository, list(_MEMBERS), stage)
        if not (folder / _WEIGHTS).exists():
            raise FileNotFoundError(f"hf://{repository} holds no saved agent. For a file in it, give its whole URL.")
        with zipfile.ZipFile(stage / "agent.keras", "w", strict_timestamps=False) as archive:
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder).as_posix()
                if path.is_file() and (name in _MEMBERS or name.startswith("assets/")):
                    archive.write(path, name)
        yield str(stage / "agent.keras")


def _download(hub: Any, repository: str, names: list[str], stage: Path) -> Path:
    # Into an empty cache. From the usual one, the client gives an older copy whenever it cannot reach the hub.
    options = {"allow_patterns": names, "cache_dir": str(stage / "cache"), "library_name": "kerasrl"}
    return Path(hub.snapshot_download(repo_id=repository, **options))


def _is_our_card(folder: Path) -> bool:
    """Whether the card is as `upload` wrote it, without a word of its owner's."""
    facts = r"(    (Agent|Team|Steps|Observations|Actions): .*\n)+"
    pattern = re.escape(_CARD).replace(re.escape("{facts}\n"), facts).replace(re.escape("{repository}"), r"[\w./-]+")
    return re.fullmatch(pattern, (folder / _README).read_text("utf-8", "replace")) is not None

"""Agents on the Hugging Face Hub, as Keras lays models out there: a `.keras` file unpacked, and a model card."""

import contextlib
import re
import textwrap
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kerasrl import _checks
from kerasrl.saving import staging

_REPOSITORY = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)/?")
_MEMBERS = ("config.json", "metadata.json", "model.weights.h5", "assets/*")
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


def upload(repository: str, write: Callable[[str], None], facts: Mapping[str, object], overwrite: bool) -> None:
    """As one commit. `write` makes a `.keras` file at a path."""
    client = _checks.require("huggingface_hub", "hub", "Saving to the Hugging Face Hub").HfApi(library_name="kerasrl")
    with staging.folder() as stage:
        write(str(stage / "agent.keras"))
        with zipfile.ZipFile(stage / "agent.keras") as archive:
            archive.extractall(stage / "repository")
        repository = client.create_repo(repository, exist_ok=overwrite).repo_id
        # Indented, so that Markdown shows a user's names as text.
        lines = textwrap.indent("\n".join(f"{name}: {value}" for name, value in facts.items()), "    ")
        (stage / "repository" / "README.md").write_text(_CARD.format(repository=repository, facts=lines), "utf-8")
        client.upload_folder(
            repo_id=repository,
            folder_path=str(stage / "repository"),
            commit_message="Save an agent with kerasrl",
            # Or an earlier agent's replay would be loaded with this one.
            delete_patterns="assets/*replay.h5",
        )


@contextlib.contextmanager
def downloaded(repository: str) -> Iterator[str]:
    """The path of a `.keras` file."""
    hub = _checks.require("huggingface_hub", "hub", "Loading from the Hugging Face Hub")
    folder = Path(hub.snapshot_download(repo_id=repository, library_name="kerasrl", allow_patterns=list(_MEMBERS)))
    if not (folder / "model.weights.h5").exists():
        raise FileNotFoundError(f"hf://{repository} holds no saved agent. For a file in it, give the file's whole URL.")
    with staging.folder() as stage:
        with zipfile.ZipFile(stage / "agent.keras", "w", strict_timestamps=False) as archive:
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder).as_posix()
                if path.is_file() and (name in _MEMBERS or name.startswith("assets/")):
                    archive.write(path, name)
        yield str(stage / "agent.keras")

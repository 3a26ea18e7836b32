"""Imports the user's modules, and makes sure that each is the one that was named."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

# The files that were named so far.
_named: list[Path] = []


def load(name: str) -> ModuleType:
    """A module's name, which may be in the working folder, or a file's path."""
    folder, module = (
        (Path(name).resolve().parent, Path(name).resolve().stem) if name.endswith(".py") else (Path.cwd(), name)
    )
    top = module.partition(".")[0]
    if name.endswith(".py") and (top != module or not Path(name).is_file()):
        raise ValueError(f"There is no module at {name}. Name a file that exists, with no dot before its `.py`.")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    if file := _file(folder, top):
        if name.endswith(".py") and (found := _found(top)) != Path(name).resolve():
            raise _clash(top, Path(name), found)
        _named[:] = [earlier for earlier in _named if str(_folder(earlier)) in sys.path] + [file]
        _require_distinct()
    elif top not in sys.modules and importlib.util.find_spec(top) is None:
        raise ValueError(f"There is no module `{module}` in {folder}, and none is installed.")
    return importlib.import_module(module)


def _require_distinct() -> None:
    """Python holds one module of a name, so of two folders' `data.py` it would hand one to both."""
    folders = {_folder(file) for file in _named}
    due, seen = [(file, _folder(file)) for file in _named], set[Path]()
    while due:
        file, folder = due.pop()
        if file in seen:
            continue
        seen.add(file)
        name = file.parent.name if file.stem == "__init__" else file.stem
        found = _found(name)
        if found and not found.samefile(file) and any(_file(other, name) == found for other in folders):
            raise _clash(name, file, found)
        due += [(sibling, folder) for imported in _imports(file) if (sibling := _file(folder, imported))]


def _imports(file: Path) -> set[str]:
    nodes = list(ast.walk(ast.parse(file.read_bytes(), file)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _file(folder: Path, name: str) -> Path | None:
    return next((file for file in (folder / name / "__init__.py", folder / f"{name}.py") if file.is_file()), None)


def _folder(file: Path) -> Path:
    return file.parents[file.stem == "__init__"]


def _found(name: str) -> Path | None:
    """The file that `import name` gives."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(origin) if origin and Path(origin).is_file() else None


def _clash(name: str, file: Path, found: Path | None) -> ValueError:
    return ValueError(
        f"{file} and {found or 'a part of Python'} are both the module `{name}`, and Python holds only one of a name. "
        "Rename one. To vary one environment, use `env_kwargs` and `validation_env_kwargs`."
    )

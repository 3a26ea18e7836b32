"""An MkDocs hook that brings the README, CONTRIBUTING.md and the examples into the site, and mends links to them."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    examples = sorted((ROOT / "examples").glob("*.py"))
    pages = {f"examples/{path.stem}.md": f"# {path.name}\n\n````python\n{path.read_text()}````\n" for path in examples}
    pages["examples/index.md"] = "# Examples\n\n" + "".join(f"- [{path.name}]({path.stem}.md)\n" for path in examples)
    pages["index.md"] = (ROOT / "README.md").read_text()
    pages["contributing.md"] = (ROOT / "CONTRIBUTING.md").read_text()
    pages["changelog.md"] = (ROOT / "CHANGELOG.md").read_text()
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\]\((\.\./|docs/)", "](", markdown).replace("](CONTRIBUTING.md", "](contributing.md")
    markdown = markdown.replace("](CHANGELOG.md", "](changelog.md").replace("](examples)", "](examples/index.md)")
    return re.sub(r"\]\(examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)

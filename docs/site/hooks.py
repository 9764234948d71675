"""MkDocs hooks. The site has the repository's layout, so that one link works in both."""

import re
from pathlib import Path

import lessons
import reference
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
LESSONS = sorted(ROOT.glob("examples/[0-9]*.py"))
LINK = re.compile(r"\]\((?![a-z]+:)([^)#\s]+)")
LINK_TO_LESSON = re.compile(r"(\]\((?:[^)\s]*/)?\d\d_\w+)\.py\)")


def on_config(config):
    """List the pages in the order of the README's table, which comes after its other links."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = [f"docs/{path.name}" for path in ROOT.glob("docs/*.md")]
    pages.sort(key=lambda page: readme.rfind(f"]({page})"))
    looked_up = [f"docs/{name}" for name in reference.PAGES]
    config.nav = [
        {"Start": "README.md"},
        {"Guides": [page for page in pages if page not in looked_up]},
        {"Lessons": ["examples/README.md", *(f"examples/{path.stem}.md" for path in LESSONS)]},
        {"Reference": looked_up},
        *(path.name for path in sorted(ROOT.glob("*.md")) if path.name != "README.md"),
    ]


def on_files(files, config):
    contents = {}
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]:
        text = path.read_text(encoding="utf-8")
        if path.name in reference.PAGES:
            text = reference.page(path.name, whole=True)
        contents[path] = LINK_TO_LESSON.sub(r"\1.md)", text)
    for lesson in LESSONS:
        contents[lesson.with_suffix(".md")], pictures = lessons.render(lesson)
        contents |= {lesson.with_name(name): picture for name, picture in pictures.items()}
    for path, text in list(contents.items()):
        if path.suffix == ".md":  # bring the pictures and source files that it links to
            linked = {(path.parent / link).resolve() for link in LINK.findall(text)}
            contents |= {one: one.read_bytes() for one in linked - set(contents) if one.is_file()}
    theme = [file for file in files if file.src_dir != config.docs_dir]
    ours = [
        File.generated(config, path.relative_to(ROOT).as_posix(), content=content)
        for path, content in contents.items()
    ]
    return Files(theme + ours)

"""MkDocs hooks that build pages from the rest of the repository, so that nothing is copied.

Pages link to files as they lie in the repository, which is what GitHub needs. Here those links are
pointed at the site's pages. A link to a file that has no page fails the build.
"""

import inspect
import posixpath
import re
from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import xrfmap
from xrfmap.cli.app import app

ROOT = Path(__file__).parents[1]
RECIPES = sorted(path for path in (ROOT / "workflows").iterdir() if path.is_file())
# Files that the site holds as they are, by their path there.
INCLUDED = {
    "index.md": "README.md",
    "contributing.md": "CONTRIBUTING.md",
    "changelog.md": "CHANGELOG.md",
    "fit_a_map.ipynb": "examples/fit_a_map.ipynb",
}
# Files that are shown as a listing.
LISTED = {"licence.md": "LICENSE", "helm-values.md": "helm/xrfmap/values.yaml"}
# Classes that users get from a function, so that their constructors are not shown.
ONLY_RETURNED = {"CalibratedModel", "Job", "Result", "Scan"}


def slug(heading: str, separator: str = "-") -> str:
    """Return the anchor that GitHub gives a heading."""
    kept = (c for c in heading.lower() if c.isalpha() or c.isdecimal() or c in "-_ ")
    return "".join(kept).replace(" ", separator)


SITE_PATHS = {
    **{source: page for page, source in (INCLUDED | LISTED).items()},
    **{f"workflows/{path.name}": f"recipes.md#{slug(path.name)}" for path in RECIPES},
    "workflows": "recipes.md",
}


def listing(path: Path, heading: str) -> str:
    """Return a file as a code block under its name."""
    text = path.read_text("utf-8")
    return f"{heading} {path.name}\n\n```{path.suffix[1:] or 'text'}\n{text}```\n\n"


def as_text(text: str) -> str:
    """Escape the characters that Markdown or HTML would act on."""
    return re.sub(r"[&<>|*_\[]", lambda found: f"&#{ord(found[0])};", text)


def commands() -> str:
    """Return a section for each command, from its `--help`."""
    group = typer.main.get_command(app)
    lines = []
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=f"xrfmap {name}")
        usage = " ".join([context.info_name, *command.collect_usage_pieces(context)])
        lines += [f"## {name}", "", "```text", usage, "```", "", as_text(command.help), ""]
        lines += ["| Argument or option | Meaning |", "|---|---|"]
        for record in filter(None, (each.get_help_record(context) for each in command.params)):
            flag, meaning = map(as_text, record)
            lines.append(f"| <code>{flag}</code> | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def api() -> str:
    """Return a mkdocstrings directive for each public function and class."""
    functions, classes, errors = [], [], []
    for name in xrfmap.__all__:
        value = getattr(xrfmap, name)
        if inspect.isfunction(value):
            functions.append(name)
        elif inspect.isclass(value):
            (errors if issubclass(value, Exception) else classes).append(name)
    sections = {
        "Functions": functions,
        "Classes": [*classes, "patches.PatchGrid"],
        "Errors": errors,
    }
    lines = []
    for title, names in sections.items():
        lines.append(f"## {title}")
        for name in names:
            options = f"options: {{merge_init_into_class: {name not in ONLY_RETURNED}}}"
            lines.append(f"::: xrfmap.{name}\n    {options}")
    return "\n\n".join(lines)


def op_classes() -> str:
    """Return a mkdocstrings directive for each op."""
    options = "    options: {heading_level: 2, members: false, show_root_full_path: false}"
    names = (name for name, value in vars(xrfmap.ops).items() if isinstance(value, type))
    return "\n".join(f"::: xrfmap.ops.{name}\n{options}\n" for name in sorted(names))


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["toc"]["slugify"] = slug


def on_files(files: Files, config: MkDocsConfig) -> None:
    for page, source in INCLUDED.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    for page, source in LISTED.items():
        files.append(File.generated(config, page, content=listing(ROOT / source, "#")))
    recipes = "# Example workflows\n\nThese are the files of `workflows/`.\n\n"
    recipes += "".join(listing(path, "##") for path in RECIPES)
    files.append(File.generated(config, "recipes.md", content=recipes))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri
    folder = posixpath.dirname(INCLUDED.get(here, f"docs/{here}"))

    def on_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        if target in SITE_PATHS or target.startswith("docs/"):
            target = SITE_PATHS.get(target, target.removeprefix("docs/"))
            return posixpath.relpath(target, posixpath.dirname(here) or ".")
        return link[0]

    markdown = re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", on_site, markdown)
    generators = {"api": api, "commands": commands, "ops": op_classes}
    return re.sub(r"<!-- generated: (\w+) -->", lambda name: generators[name[1]](), markdown)

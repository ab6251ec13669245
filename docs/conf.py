"""Sphinx settings. The build needs no network."""

import re
from importlib.metadata import version as installed_version

project = "trio-longpoll"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib_trio"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "signature"
napoleon_use_ivar = True
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True


def add_toctrees(app, page, source):
    """Make the sidebar from the index's headings and links.

    Sphinx needs toctree directives, but they would be noise to those who read the plain Markdown.
    """
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            caption = section.partition("\n")[0]
            links = re.findall(r"^- \[(.+?)\]\((.+?)\)", section, re.MULTILINE)
            entries = "".join(f"{title} <{target}>\n" for title, target in links)
            source[0] += f'\n```{{toctree}}\n:caption: "{caption}"\n:hidden:\n\n{entries}```\n'


def name_public_classes(app, what, name, obj, options, signature, returns):
    """An argument that takes the Client or Lease of aio or blocking is typed with their base."""
    return signature and re.sub(r"[~\w.]*\b(Client|Lease)Handle", r"\1", signature), returns


def setup(app):
    app.connect("autodoc-process-signature", name_public_classes)
    app.connect("source-read", add_toctrees)

"""Sphinx's settings: ./run sphinx-build docs build/site"""

import learners

project = "learners"
release = learners.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3  # as GitHub makes them, so that one link serves both
default_role = "code"  # docstrings mark code with single backticks
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # most are `PyTree`, and each docstring says what its arguments are
napoleon_use_ivar = True

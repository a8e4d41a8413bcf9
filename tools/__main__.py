"""`python -m primrefs.tools` is the `primrefs` command."""

from .cli import app

if __name__ == "__main__":
    app(prog_name="primrefs")

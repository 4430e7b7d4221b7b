"""What ltune serves over HTTP: OpenAI's protocol, and pages for a browser."""

from importlib.util import find_spec

from ltune.errors import require


def require_extra(command: str) -> None:
    """Call before importing any module of this package."""
    require(
        all(map(find_spec, ("fastapi", "nbformat", "python_multipart", "uvicorn"))),
        f"`ltune {command}` needs the web extra: pip install 'ltune[web]'",
    )

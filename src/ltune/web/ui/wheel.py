"""This very installation as a wheel, so that a notebook runs the ltune that wrote its config."""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import ltune

NAME = f"ltune-{ltune.__version__}-py3-none-any.whl"
_CODE = (".py", ".jinja", ".css", ".js", ".svg")
_TAGS = "Wheel-Version: 1.0\nGenerator: ltune\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _package() -> dict[str, bytes]:
    """The code alone. In a checkout, the user's own files may lie among it, and among the presets."""
    folder = Path(ltune.__file__).parent
    paths = (path for path in sorted(folder.rglob("*")) if path.suffix in _CODE and path.is_file())
    return {path.relative_to(folder.parent).as_posix(): path.read_bytes() for path in paths}


def _listing(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def wheel() -> bytes:
    info, installed = f"ltune-{ltune.__version__}.dist-info", distribution("ltune")
    files = _package()
    files |= {f"{info}/{name}": (installed.read_text(name) or "").encode() for name in ("METADATA", "entry_points.txt")}
    files[f"{info}/WHEEL"] = _TAGS.encode()
    files[f"{info}/RECORD"] = ("".join(map(_listing, files, files.values())) + f"{info}/RECORD,,\n").encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()

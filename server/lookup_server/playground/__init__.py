"""GET /: the playground, one static page."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

router = APIRouter()

_PAGE = files(__name__).joinpath("index.html").read_text(encoding="utf-8")


def _hash_of(tag: str) -> str:
    [text] = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# The browser runs the page's own script and style and nothing else, and talks to this server only.
_POLICY = (
    f"default-src 'none'; script-src {_hash_of('script')}; style-src {_hash_of('style')}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def page(status: int = 200) -> Response:
    return HTMLResponse(_PAGE, status, {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})


@router.get("/")
async def playground() -> Response:
    return page()

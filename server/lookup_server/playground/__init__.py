"""GET /: the playground, one static page."""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

router = APIRouter()

# They become one module, in this order. The page is one response, so it works while the model loads and needs no key.
_SCRIPT_FILES = ("api.js", "models.js", "pictures.js", "composer.js", "answers.js", "conversation.js")


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash_of(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_SCRIPT = "\n".join(map(_read, _SCRIPT_FILES))
_STYLE = _read("style.css")
_PAGE = _read("index.html").replace("</style>", f"{_STYLE}</style>").replace("</script>", f"{_SCRIPT}</script>")

# The browser runs the page's own script and style and nothing else, and talks to this server only.
_POLICY = (
    f"default-src 'none'; script-src {_hash_of(_SCRIPT)}; style-src {_hash_of(_STYLE)}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def page(status: int = 200) -> Response:
    return HTMLResponse(_PAGE, status, {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})


@router.get("/")
async def playground() -> Response:
    return page()

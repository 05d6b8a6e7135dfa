"""`tunewright api`. The address is checked and taken before torch is imported, so a fault in it shows at once."""

import logging
import os
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tunewright.errors import RecipeError
from tunewright.recipe import Recipe

if TYPE_CHECKING:
    import uvicorn

    from tunewright.inference.model import TunedModel
    from tunewright.inference.rewards import RewardModel

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5  # for answers in progress when the server is told to stop


class Endpoint:
    """What is not given comes from API_HOST, API_PORT, API_KEY and API_MODEL_NAME. Port 0 is any that is free."""

    def __init__(
        self, host: str | None = None, port: int | None = None, key: str | None = None, name: str | None = None
    ) -> None:
        if not (find_spec("fastapi") and find_spec("uvicorn")):
            raise RecipeError("The server needs FastAPI and uvicorn.", "Run: pip install 'tunewright[api]'")
        from tunewright.inference.server.gate import is_loopback

        host = host or _variable("API_HOST") or "127.0.0.1"
        number = (_variable("API_PORT") or "8000") if port is None else str(port)
        self._key, self.name = key or _variable("API_KEY"), name or _variable("API_MODEL_NAME")
        if not (number.isdecimal() and int(number) < 2**16):
            raise RecipeError(f"API_PORT should be a number up to 65535, not {number!r}.")
        if not (self._key or is_loopback(host)):
            raise RecipeError(
                f"API_HOST: {host} would open the model to other machines, and there is no API_KEY.",
                "Set API_KEY to a long random secret, or unset API_HOST.",
            )
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, int(number)), family=family)
        except OSError as error:
            problem = f"The server cannot listen on {host}, port {number}: {os.strerror(error.errno or 0)}."
            raise RecipeError(problem, "Choose another API_HOST or API_PORT.") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/v1"
        self._server: uvicorn.Server | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def serve(self, model: "TunedModel | RewardModel", recipe: Recipe) -> None:
        """Returns after `stop`, Ctrl-C or SIGTERM."""
        import uvicorn

        from tunewright.inference.server.app import create_app

        name = self.name or _name_of(recipe)
        app = create_app(model, name, self._key)
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=GRACE_SECONDS)
        self._server = uvicorn.Server(config)
        logger.info("Serving %s at %s", name, self.url)
        self._server.run([self._socket])

    def stop(self) -> None:
        """From another thread."""
        if self._server:
            self._server.should_exit = True


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _name_of(recipe: Recipe) -> str:
    source = (recipe.model.model_name_or_path, *recipe.tuning.adapter_name_or_path)[-1]
    return Path(source).resolve().name if Path(source).is_dir() else source

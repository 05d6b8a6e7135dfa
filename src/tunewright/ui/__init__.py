"""The web UI: a thin front end over the ordinary commands. Its process imports no torch."""

import gc
import logging
import os
import socket
from importlib.util import find_spec
from pathlib import Path

from tunewright.errors import RecipeError

logger = logging.getLogger(__name__)


def serve(
    data_dir: str | Path = "data",
    runs_dir: str | Path = "saves",
    *,
    host: str | None = None,
    port: int | None = None,
    password: str | None = None,
) -> None:
    """Serves until Ctrl-C. What is not given comes from GRADIO_SERVER_NAME, GRADIO_SERVER_PORT and WEBUI_PASSWORD."""
    if not find_spec("gradio"):
        raise RecipeError("The web UI needs Gradio.", "Run: pip install 'tunewright[ui]'")
    from tunewright.inference.server.gate import is_loopback
    from tunewright.ui.jobs import PASSWORD_VARIABLE

    host = (host or os.environ.get("GRADIO_SERVER_NAME") or "127.0.0.1").strip("[] ")
    number = (os.environ.get("GRADIO_SERVER_PORT", "").strip() or "7860") if port is None else str(port)
    password = password or os.environ.get(PASSWORD_VARIABLE)
    if not (password or is_loopback(host)):
        raise RecipeError(
            f"GRADIO_SERVER_NAME: {host} would let other machines run programs on this one, and there is no login.",
            f"Set {PASSWORD_VARIABLE} to a long random secret, or keep to 127.0.0.1 and reach it with `ssh -L`.",
        )
    try:
        listener = socket.create_server((host, int(number)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, ValueError, OverflowError) as error:
        reason = os.strerror(error.errno or 0) if isinstance(error, OSError) else "that is not a port"
        problem = f"The web UI cannot listen on {host}, port {number}: {reason}."
        raise RecipeError(problem, "Choose another GRADIO_SERVER_NAME or GRADIO_SERVER_PORT.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    gc.disable()  # it would scan Gradio's objects again and again as they are imported
    try:
        import uvicorn

        from tunewright.ui.app import create_app
        from tunewright.ui.runs import Workspace

        app = create_app(Workspace(Path(data_dir).expanduser(), Path(runs_dir).expanduser()), password)
    finally:
        gc.freeze()
        gc.enable()
    logger.info("The web UI is at http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
    with listener:
        uvicorn.Server(config).run([listener])

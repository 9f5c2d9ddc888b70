"""Starts an application on real uvicorn and gunicorn workers."""

import os
import sys

from tests.support.processes import ROOT, Server, free_port

SECRET_KEY = "for the Django example"
WORKERS = {
    "uvicorn": "uvicorn --workers 2 --timeout-worker-healthcheck 60 --port {port}",
    "single-uvicorn": "uvicorn --port {port}",
    "single": "gunicorn",
    "forked": "gunicorn --workers 2",
    "preloaded": "gunicorn --workers 2 --preload",
    "threaded": "gunicorn --workers 2 --threads 4 --preload",
}


def serving(workers, target, directory, **env):
    port = free_port()
    command = WORKERS[workers].format(port=port).split()
    if command[0] == "gunicorn":
        command += ["--bind", f"127.0.0.1:{port}", "--no-control-socket"]
    env = {
        **os.environ,
        "SECRET_KEY": SECRET_KEY,
        "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)]),
        **env,
    }
    return Server([sys.executable, "-m", *command, target], port, directory / "log", cwd=directory, env=env)

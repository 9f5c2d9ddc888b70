"""A Flask application for gunicorn. It talks to its test through files in the working directory."""

from pathlib import Path

from flask import Flask, Response, send_file

from comporta import Gate
from comporta.wsgi import GateMiddleware
from tests.support.processes import eventually

site = Flask(__name__)
site.config["PROPAGATE_EXCEPTIONS"] = True


@site.post("/stream")
def stream():
    def chunks():
        with Path("runs").open("a") as runs:
            runs.write("x")
        yield b"first,"
        eventually(Path("released").exists)
        yield from [b"more," * 1000] * 100

    return Response(chunks())


@site.route("/fail/handler", methods=["GET", "POST"])
def fail_in_handler():
    raise RuntimeError("planned")


@site.route("/fail/stream", methods=["GET", "POST"])
def fail_before_the_first_chunk():
    return Response(fail_in_handler() for _ in "once")


@site.route("/file", methods=["GET", "POST"])
def file():
    return send_file(__file__)


def plain(environ, start_response):
    """What WSGI allows and Flask never does."""
    if not environ["PATH_INFO"].startswith("/plain/"):
        return site(environ, start_response)
    write = start_response("200 OK", [("content-length", "7"), ("x-own", "1")])
    if environ["PATH_INFO"] == "/plain/fail":
        raise RuntimeError("planned")
    write(b"written")
    return []


app = GateMiddleware(plain, gate=Gate.from_file("comporta.toml"))

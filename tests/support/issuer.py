"""Tokens for tests: those of saas.toml's shared secret, and an issuer that publishes its signing keys."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jwt
from jwt.utils import base64url_encode

SAAS = Path(__file__).with_name("saas.toml")
SECRET = "a-secret-for-tests-that-is-long-enough-for-every-hmac-algorithm-there-is"
ISSUER = "https://id.example.com"
FAR_OFF = 4_000_000_000


def token(signing_key=SECRET, algorithm="HS256", kid=None, header=None, **claims):
    """A claim, or a member of the `header`, that is given as None is left out."""
    claims = {"iss": ISSUER, "aud": "api", "exp": FAR_OFF, "org": "globex", "sub": "ann"} | claims
    parts = {"typ": "JWT", "alg": algorithm, "kid": kid} | (header or {}), claims
    texts = (json.dumps({name: value for name, value in each.items() if value is not None}) for each in parts)
    signed = b".".join(base64url_encode(text.encode()) for text in texts)
    signer = jwt.get_algorithm_by_name(algorithm)
    return (signed + b"." + base64url_encode(signer.sign(signed, signer.prepare_key(signing_key)))).decode()


def published(private_key, algorithm, **members):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(private_key.public_key(), as_dict=True) | members


class Issuer(ThreadingHTTPServer):
    """Serves `keys` at `url`, unless `answer` is set to a function of the request's handler."""

    answer = None
    fetches = 0

    def __init__(self, keys):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.keys, self.url = keys, f"http://127.0.0.1:{self.server_port}/jwks.json"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a gate hangs up on an answer that is too slow or too large


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += 1
        (self.server.answer or _Handler.send_keys)(self)

    def send_keys(self):
        self.send(200, json.dumps({"keys": self.server.keys}).encode())

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

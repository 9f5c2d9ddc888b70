"""The real nginx and Caddy, on the files in deploy/ with our own addresses put in."""

import asyncio
import os
import ssl
import subprocess

from websockets.asyncio.client import connect

from tests.support.processes import ROOT, Server, program

NGINX_MAIN = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include site.conf;
}
"""
CADDY_GLOBALS = "{\n\tadmin off\n\tauto_https off\n\tdefault_bind 127.0.0.1\n}\n"


def substituted(name, replacements):
    text = (ROOT / "deploy" / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


def self_signed(directory):
    """Writes certificate.pem and private.pem, for 127.0.0.1."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api.test"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout private.pem -out certificate.pem"
    subprocess.run([program("openssl"), *request.split()], cwd=directory, check=True, capture_output=True)


def nginx(directory, port, addresses, variant=""):
    self_signed(directory)
    ours = addresses | {"listen 443": f"listen 127.0.0.1:{port}"}
    site = substituted(f"nginx{variant}.conf", ours | {"/etc/ssl/comporta": str(directory)})
    (directory / "site.conf").write_text(site)
    (directory / "nginx.conf").write_text(NGINX_MAIN)
    command = [program("nginx"), "-p", directory, "-c", directory / "nginx.conf", "-e", "stderr"]
    server = Server(command, port, directory / "log")
    server.url = f"https://127.0.0.1:{port}"
    server.tls = ssl.create_default_context(cafile=directory / "certificate.pem")
    return server


def caddy(directory, port, addresses, variant=""):
    site = substituted(f"Caddyfile{variant}", addresses | {"api.example.com": f"http://:{port}"})
    (directory / "Caddyfile").write_text(CADDY_GLOBALS + site)
    homes = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(directory))
    command = [program("caddy"), "run", "--config", directory / "Caddyfile"]
    server = Server(command, port, directory / "log", env=homes | {"PATH": os.environ["PATH"]})
    server.tls = None
    return server


def echo_over_websocket(front, text, headers=None):
    """With the async client. The sync one reads and writes a TLS socket from two threads, which is unsafe."""

    async def talk():
        url = front.url.replace("http", "ws") + "/socket"
        async with connect(url, additional_headers=headers, ssl=front.tls, proxy=None) as websocket:
            await websocket.send(text)
            return await asyncio.wait_for(websocket.recv(), 20)

    return asyncio.run(talk())

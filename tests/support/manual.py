"""Follows a page of the manual from top to bottom in one shell, as its reader would.

A block that is neither `sh` nor `text` is saved under the name that ends the sentence before it. A `text`
block is what the commands before it print: its lines come in that order, among any others, and `…` is any
text. Only the ports are changed, to free ones.
"""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress

from tests.support.processes import eventually, free_port, is_listening

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_PAGE_PORT = re.compile(r"\b80[08][01]\b")
_SERVER = re.compile(r"^((?:uvicorn|comporta serve|PORT=\d+ node) .*?)(?: &)?$", re.MULTILINE)
_LONGEST_PAGE = 30  # seconds, from the start of its servers


class Reader:
    def __init__(self, folder, env):
        self.folder, self._scratch = folder / "project", folder
        self.folder.mkdir()
        self._ports = {}
        self._steps = 0
        self._shell = subprocess.Popen(
            ["bash", "-eo", "pipefail"],
            cwd=self.folder,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)  # the group is the one that the shell began
        self._shell.communicate()

    def port(self, on_the_page):
        return self._ports.setdefault(str(on_the_page), free_port())

    def follow(self, text):
        text = _PAGE_PORT.sub(lambda found: str(self.port(found[0])), text)
        printed = ""
        for block in FENCE.finditer(text):
            language, content = block.groups()
            if language == "sh":
                printed = self.type(content)
            elif language == "text":
                assert shows(printed, content), f"The page shows:\n{content}\nBut it printed:\n{printed}"
            else:
                name = re.search(r"as\s`([\w.]+)`:\s+\Z", text[: block.start()])
                assert name, f"The page does not say where to save:\n{content}"
                (self.folder / name[1]).write_text(content)

    def type(self, commands):
        """Returns what they print. A server is left running, as if in a terminal of its own."""
        servers = " ".join(_SERVER.findall(commands))
        if servers and (turns_after := -time.time() % 3600) < _LONGEST_PAGE:
            time.sleep(turns_after)  # or hourly limits would renew halfway down the page
        self._steps += 1
        script, log = self._scratch / f"{self._steps}.sh", self._scratch / f"{self._steps}.log"
        script.write_text(_SERVER.sub(r"\1 &", commands))
        print(f". '{script}' > '{log}' 2>&1 < /dev/null; echo done", file=self._shell.stdin, flush=True)
        assert self._shell.stdout.readline() == "done\n", f"{commands}\n{log.read_text()}"
        for port in re.findall(r"port[ =](\d+)", servers, re.IGNORECASE):
            eventually(lambda port=port: is_listening(int(port)), f"{servers}, which logs to {log}")
        return log.read_text()


def shows(printed, expected):
    lines = (" ".join(line.split()) for line in printed.splitlines())
    patterns = (
        re.escape(" ".join(line.split())).replace("…", ".*") for line in expected.splitlines() if line
    )
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)

"""What makes two attempts the same request."""

from hashlib import sha256

from comporta.bodies.media import delimiter


class Fingerprint:
    """A digest of the method, path, query and body, fed as the body arrives.

    A multipart body is hashed without its delimiters but with their positions, so a new boundary
    changes nothing and moving a byte from one part to the next does.
    """

    __slots__ = ("_content", "_cuts", "_delimiter", "_hashed", "_held", "head")

    def __init__(self, method: str, path: str, query: bytes, content_type: str) -> None:
        target = path.encode(errors="surrogatepass")
        self.head = sha256(b"%b %d %b%b" % (method.encode(), len(target), target, query)).digest()
        self._content = sha256(self.head)
        self._delimiter = delimiter(content_type)
        if self._delimiter:
            self._cuts = sha256()
            self._hashed = 0
            self._held = b"\r\n"  # lets the first delimiter match like the others

    def update(self, chunk: bytes) -> None:
        if not self._delimiter:
            self._content.update(chunk)
            return
        line = b"\r\n" + self._delimiter
        data = self._held + chunk
        start = 0
        found = data.find(line)
        while found >= 0:
            after = found + len(line)
            if data.startswith((b"\r\n", b"--"), after):
                self._hash(data[start:found])
                self._cuts.update(b"%d," % self._hashed)
                start = after
            found = data.find(line, after)
        # The last bytes may be the start of a delimiter that the next chunk completes.
        undecided = max(start, len(data) - len(line) - 1)
        self._hash(data[start:undecided])
        self._held = data[undecided:]

    def digest(self) -> bytes:
        if not self._delimiter:
            return self._content.digest()
        content = self._content.copy()
        content.update(self._held)
        return sha256(self._cuts.digest() + content.digest()).digest()

    def _hash(self, content: bytes) -> None:
        self._content.update(content)
        self._hashed += len(content)

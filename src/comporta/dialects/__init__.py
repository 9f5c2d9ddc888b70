"""How limits and refusals are spelt on the wire. The server writes them and the client reads them.

A *dialect* is a style of limit headers and error bodies. A *cause* is one reason for refusing a request.

To add a refusal, add one entry to `CAUSES` in `causes.py`, or to `BODY_CAUSES` in `body_causes.py` if a check
of the body raises it. Every dialect and the client take its status, code and wording from that entry.

| Files | Job |
|---|---|
| `causes.py`, `body_causes.py`, `wording.py` | the causes, and the functions that build a cause |
| `writing.py` | the server's half |
| `vendor_headers.py` | the headers of a relayed answer that callers must not see |
| `styles/` | a file for each dialect's headers and error body |
| `reading.py`, `reading_times.py`, `reading_errors.py` | the client's half |
"""

"""How limits and refusals are spelt on the wire. The server writes them and the client reads them."""

// express-rate-limit in two header styles, and a route with no limit. Prints its port.
import express from "express";
import { rateLimit } from "express-rate-limit";

const [limit, windowSeconds] = process.argv.slice(2).map(Number);
const settings = { limit, windowMs: windowSeconds * 1000, keyGenerator: (request) => request.get("X-API-Key") };
const answer = (request, response) => response.json({ ok: true });

const server = express()
  .get("/draft-8", rateLimit({ ...settings, standardHeaders: "draft-8", legacyHeaders: false }), answer)
  .get("/legacy", rateLimit(settings), answer)
  .get("/unlimited", answer)
  .listen(0, "127.0.0.1", () => console.log(server.address().port));

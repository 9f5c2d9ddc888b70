// API_URL=http://127.0.0.1:8000 API_KEY=... node create-envelopes.mjs 10
import { QuotaExhausted, retryingFetch } from "./retrying-fetch.mjs";

const call = retryingFetch({
  serverDeduplicates: true,
  onWait: ({ resumeAfter, status }) => console.error(`waiting ${resumeAfter} s after ${status ?? "no response"}`),
});

try {
  for (let number = 1; number <= Number(process.argv[2] ?? 1); number++) {
    const response = await call(`${process.env.API_URL}/v1/envelopes`, {
      method: "POST",
      headers: { Authorization: `Bearer ${process.env.API_KEY}`, "Content-Type": "application/json" },
      body: JSON.stringify({ number }),
    });
    console.log(response.status, await response.text());
  }
} catch (error) {
  if (!(error instanceof QuotaExhausted)) throw error;
  console.error(error.message);
  process.exitCode = 1;
}

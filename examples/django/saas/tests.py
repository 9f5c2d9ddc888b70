"""Run with `python manage.py test`."""

from django.conf import settings
from django.test import TestCase

from comporta.testing import MemoryGate

ANA = {"organisation": "acme", "email": "ana@example.com", "password": "correct-horse"}


class LimitsTest(TestCase):
    def setUp(self):
        self.gate = MemoryGate(settings.BASE_DIR / "comporta.toml")
        self.enterContext(self.gate)
        self.enterContext(
            self.settings(
                COMPORTA={"gate": self.gate, "identify": settings.COMPORTA["identify"]},
                PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],  # for speed
            )
        )
        self.headers = {"authorization": "Bearer " + self.client.post("/signup", ANA).json()["token"]}

    def test_five_wrong_passwords_shut_the_login_for_a_while(self):
        statuses = [self.client.post("/login", {**ANA, "password": "guess"}).status_code for _ in range(6)]
        self.assertEqual(statuses, [401] * 5 + [429])
        self.assertEqual(self.client.post("/login", ANA).status_code, 429)
        self.gate.clock.advance(3600)
        self.assertEqual(self.client.post("/login", ANA).status_code, 200)

    async def test_a_report_spends_the_quota(self):
        await self.async_client.post("/v1/reports", {"title": "January"}, headers=self.headers)
        response = await self.async_client.get("/v1/reports", headers=self.headers)
        self.assertEqual([report["title"] for report in response.json()], ["January"])
        self.assertEqual((await self.gate.aio.usage("acme")).quotas[0].remaining, 4)

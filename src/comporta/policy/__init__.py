"""The usage contract of an API, checked and compiled when it is loaded."""

import os
from collections.abc import Mapping
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any

from comporta.errors import PolicyError
from comporta.policy import sections, values
from comporta.policy.alerts import read_alerts
from comporta.policy.calendar import Calendar
from comporta.policy.credentials import read_api_key_places, read_jwt
from comporta.policy.dialect import read_dialect
from comporta.policy.environment import Environment, actions_of, route_table
from comporta.policy.files import parse_toml, read_policy_file, with_long_numbers_shortened
from comporta.policy.plans import Plan
from comporta.policy.table import Table
from comporta.policy.upstreams import read_upstreams

__all__ = ["Policy", "values"]

_SETTINGS = (
    "dialect draft_12_fields timezone store public origin plans sandbox limits quotas routes usage probes"
    " cors errors idempotency spool timeouts alerts docs upstreams on_store_down jwt api_keys"
    " shadow on_unidentified actions"
)


class Policy:
    """A checked policy. The keywords are the settings of a policy file, with dictionaries for its tables."""

    def __init__(self, /, **settings: Any) -> None:
        root = Table(settings, "", _SETTINGS)
        self._settings = settings
        self.shadow = root.shadow = root.get("shadow", values.flag, False)
        self.dialect = read_dialect(root)
        self.timezone: tzinfo = root.get("timezone", values.zone, UTC)
        self.calendar = Calendar(self.timezone)
        self.store = root.get("store", values.text, None)
        self.on_store_down = root.get("on_store_down", values.choice("refuse", "local"), "refuse")
        self.origin = sections.read_origin(root)
        self.jwt = read_jwt(root)
        self.api_key_places = read_api_key_places(root)
        self.sandbox = sections.read_sandbox(root)
        self.cors = sections.read_cors(root)
        self.idempotency = sections.read_idempotency(root)
        self.spool = sections.read_spool(root)
        self.timeouts = sections.read_timeouts(root)
        # The sandbox's limits are the live ones divided by this, unless the policy states them itself.
        self.divide_by = self.sandbox.divide_by if self.sandbox else 1
        self.upstreams = read_upstreams(root)
        self.alerts = read_alerts(root)

        upstream_names = tuple(self.upstreams)
        self._live = Environment(root, self.dialect, upstream_names)
        # The sandbox is compiled even with no `[sandbox]` table, so that a wrong sandbox value is reported.
        self._in_sandbox = Environment(root.as_sandbox(self.divide_by), self.dialect, upstream_names)
        self.routes = route_table(self._live, self._in_sandbox)
        self.actions = actions_of(self._live, self._in_sandbox)
        self.units = self._live.units
        self.docs = self._live.docs

        # These three have the values for live callers. The sandbox's are in `environment(sandbox=True)`.
        self.limits = self._live.limits
        self.quotas = self._live.quotas
        self.plans = self._live.plans

        self.quota_units = {name: quota.unit for name, quota in self.quotas.items()}
        self.keeps_records = any(quota.keep_records for quota in self.quotas.values())
        plan_quotas = [quota for plan in self.plans.values() for quota in plan.quotas.values()]
        # Overage is use beyond a quota that is billed and not refused. A quota or a plan may allow it.
        self.has_overage = any(quota.overage for quota in (*self.quotas.values(), *plan_quotas))
        # A quota that is itself unlimited refuses nothing, so it is there only to record use.
        only_records_use = any(quota.count == values.UNLIMITED for quota in self.quotas.values())
        # Whether an invoice may be made from the store.
        self.can_bill = self.has_overage or self.keeps_records or only_records_use

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Policy":
        return cls.from_toml(read_policy_file(Path(path)), str(path))

    @classmethod
    def from_toml(cls, text: str, name: str = "policy") -> "Policy":
        """Loads a policy from TOML text. Every error message starts with `name`."""
        try:
            return cls(**parse_toml(text, name))
        except RecursionError:
            raise PolicyError(f"{name}: its tables or lists nest too deeply.") from None
        except PolicyError as error:
            raise PolicyError(f"{name}: {error}") from None
        except ValueError:
            # Python refuses to read or print an integer of over 4,300 digits, and its error names no
            # setting. A shortened number is still too large, so loading again gives an error that names
            # the setting.
            shortened = with_long_numbers_shortened(text)
            if shortened == text:
                raise
            return cls.from_toml(shortened, name)

    def environment(self, sandbox: bool) -> Environment:
        """The limits, quotas and plans that apply to sandbox callers, or else to live ones."""
        return self._in_sandbox if sandbox else self._live

    def plan(self, name: str) -> Plan:
        """The live plan of this name, or the default plan if the policy has no such plan."""
        return self.plans.get(name) or self.plans["default"]

    def states(self, *setting: str) -> bool:
        """Whether the policy itself gives a setting a value, as opposed to leaving it at its default.

        For example, `states("origin", "limit")` asks about `limit` under `[origin]`.
        """
        table: Any = self._settings
        for name in setting:
            if not isinstance(table, Mapping) or name not in table:
                return False
            table = table[name]
        return True

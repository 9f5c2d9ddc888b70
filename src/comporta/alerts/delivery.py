"""One attempt at a delivery, and when the next one is due."""

import logging
import random
from http import HTTPStatus

from comporta.alerts.outbox import Delivery, Outbox
from comporta.alerts.webhook import Sender

_log = logging.getLogger("comporta")

# The wait after each failure. After the last, about three days in, the delivery has failed.
RETRY_AFTER = (5, 30, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 14 * 3600, 20 * 3600, 24 * 3600)
_JITTER = 0.1
# Past the timeout by this much, an attempt is taken for a dead worker's and is made again.
RECLAIM_AFTER = 20


def deliver_next(outbox: Outbox, sender: Sender) -> bool:
    """False if nothing is due for this endpoint."""
    name = sender.endpoint.name
    event = outbox.next_due(name)
    if event is None:
        return False
    waiting = event.deliveries[name]
    if outbox.is_gone(sender.endpoint):
        outbox.move(event.id, name, waiting, Delivery("failed", waiting.attempts, None, "endpoint gone"))
        return True
    attempts = waiting.attempts + 1
    # The claim is a place further back in the queue, so a worker that dies has nothing to give back.
    reclaim_at = outbox.now() + sender.endpoint.timeout + RECLAIM_AFTER
    claimed = Delivery("pending", attempts, reclaim_at, waiting.result)
    if not outbox.move(event.id, name, waiting, claimed):
        return True

    status, result = sender.send(event.id, event.body)
    if status and 200 <= status < 300:
        outcome = Delivery("delivered", attempts, None, result)
    elif status == HTTPStatus.GONE:
        outbox.mark_gone(sender.endpoint)
        outcome = Delivery("failed", attempts, None, result)
        _log.error(
            "The alert endpoint %s answered 410, so it gets no more alerts."
            " To take it up again, change its url or run `comporta alerts resend %s`.",
            name,
            event.id,
        )
    elif attempts > len(RETRY_AFTER):
        outcome = Delivery("failed", attempts, None, result)
        _log.error(
            "Gave up on the alert %s to %s (%s). See `comporta alerts resend`.", event.id, name, result
        )
    else:
        retry_after = RETRY_AFTER[attempts - 1] * random.uniform(1 - _JITTER, 1)
        outcome = Delivery("pending", attempts, outbox.now() + retry_after, result)
        _log.warning("The alert %s did not reach %s (%s) and will be retried.", event.id, name, result)
    outbox.move(event.id, name, claimed, outcome)
    return True

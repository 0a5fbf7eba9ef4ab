"""One NATS connection that reconnects for ever."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf

from nats import errors as nats_errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from ...schemas.urls import without_credentials
from ...schemas.wire.names import is_reply_subject
from ..logs import Throttle, log
from ..settings import Settings
from .access import connect_options, denied_subject, refusal_of
from .wire import Message, Wire, as_message, handle_each

# What a request to the broker can raise when the broker, or the one asked, is away.
BROKER_ERRORS = (nats_errors.Error, TimeoutError)


class Bus:
    def __init__(self, settings: Settings, name: str, *, quiet: bool = False) -> None:
        self.settings = settings
        self.names = settings.names
        # Counts connections. What was delivered on an earlier one may come from a stream that no longer exists.
        self.epoch = 0
        # Streams that were seen to hold something: on which connection, and until when that counts.
        self.used_streams: dict[str, tuple[int, float]] = {}
        self.on_reconnect: list[Callable[[], object]] = []
        self.on_disconnect: list[Callable[[], None]] = []
        # Called with a subject, in lower case, that the broker does not let this user use.
        self.on_denied: list[Callable[[str], None]] = []
        # nats-py refuses to publish a moment before it reports an outage, so this must not be left from the last one.
        self.down_since, self.reconnected_at = inf, -inf
        self.last_error: Exception | None = None
        self._inbox_prefix = settings.inbox_prefix or f"{settings.reply_prefix}fleet."
        self._name = name
        self._quiet = quiet
        self._client = Wire()
        # Publishes without waiting, and returns False while the broker is away.
        self.send, self.send_all = self._client.send, self._client.send_all
        # Writes what has been published, which otherwise waits for the next iteration of the loop.
        self.send_now = self._client.write_pending
        self.tap, self.untap = self._client.tap, self._client.untap
        self._throttle = Throttle()
        self._outage_is_logged = self._refusal_is_logged = self._is_knocking = False

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def address(self) -> str:
        """The URL without its credentials."""
        return without_credentials(self.settings.nats_url)

    async def connect(self) -> None:
        """Returns once the broker answers, however long that takes. Raises StartError if it refuses us."""
        self._is_knocking = True
        await self._client.connect(
            [url if "://" in url else f"nats://{url}" for url in self.settings.nats_url.split(",")],
            name=self._name,
            inbox_prefix=self._inbox_prefix.rstrip("."),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.2,  # pyright: ignore[reportArgumentType]
            ping_interval=2,
            max_outstanding_pings=3,
            # With no buffer, publishing never waits and nothing stale is sent after an outage.
            pending_size=0,
            # Subjects are checked where they enter the fleet.
            skip_subject_validation=True,
            error_cb=self._report_error,
            disconnected_cb=self._disconnected,
            reconnected_cb=self._reconnected,
            **connect_options(self.settings),
        )
        self._outage_is_logged = self._is_knocking = False

    async def connect_within(self, seconds: float) -> bool:
        try:
            await asyncio.wait_for(self.connect(), seconds)
        except TimeoutError:
            return False
        return True

    @property
    def why_unreachable(self) -> str:
        return f"cannot reach NATS at {self.address}: {self.last_error or 'no answer'}"

    async def close(self) -> None:
        self.on_disconnect.clear()
        with contextlib.suppress(*BROKER_ERRORS, OSError):
            if self.is_connected:
                await self._client.flush(timeout=2)
        with contextlib.suppress(*BROKER_ERRORS, OSError):
            await self._client.close()

    def new_inbox(self) -> str:
        return self._inbox_prefix + secrets.token_hex(10)

    def may_answer(self, subject: object) -> bool:
        """Whether a subject that someone else has named is an inbox, and so safe to publish to."""
        return is_reply_subject(subject, self.settings.reply_prefix)

    async def request(self, subject: str, data: bytes = b"", timeout: float = 5.0) -> Message:
        return as_message(await self._client.request(subject, data, timeout))

    async def request_all(
        self, subject: str, questions: list[bytes], timeout: float, headers: list[dict[str, str]] | None = None
    ) -> list[Message]:
        """Sends many requests in one write, and returns their replies in order. That is far cheaper than `request`."""
        inbox, replies, is_complete = self.new_inbox(), dict[str, Message](), asyncio.Event()
        addresses = [f"{inbox}.{number}" for number in range(len(questions))]

        def hear(reply: Message) -> None:
            replies[reply.subject] = reply
            if len(replies) == len(questions):
                is_complete.set()

        if not questions:
            return []
        subscription = await self.subscribe(f"{inbox}.*", hear)
        try:
            for number, question in enumerate(questions):
                self.send(subject, question, addresses[number], headers[number] if headers else None)
            async with asyncio.timeout(timeout):
                await is_complete.wait()
        finally:
            await self.unsubscribe(subscription)
        return [replies[address] for address in addresses]

    async def subscribe(self, subject: str, handle: Callable[[Message], None], *, queue: str = "") -> Subscription:
        return await self.subscribe_to_runs(subject, partial(handle_each, handle), queue=queue)

    async def subscribe_to_runs(
        self, subject: str, handle: Callable[[list[Message]], None], *, queue: str = ""
    ) -> Subscription:
        """Has `handle` called once for the messages that arrive together."""

        async def deliver(message: Msg) -> None:
            handle([as_message(message)])

        subscription = await self._client.subscribe(subject, queue=queue, cb=deliver)
        self._client.hand_over(subscription, handle)
        return subscription

    async def unsubscribe(self, subscription: Subscription) -> None:
        with contextlib.suppress(*BROKER_ERRORS):
            await subscription.unsubscribe()

    async def flush(self) -> None:
        """Returns once the broker has seen everything sent so far."""
        await self._client.flush()

    async def _report_error(self, error: Exception) -> None:
        self.last_error = error
        if refusal := refusal_of(error, self.address):
            if self._is_knocking:
                # Closing the connection can report it once more.
                self._is_knocking, self._refusal_is_logged = False, True
                raise refusal
            if not self._refusal_is_logged:
                self._refusal_is_logged = True
                log.error(f"{refusal}; still trying")
        elif subject := denied_subject(error):
            for callback in self.on_denied:
                callback(subject)
            if not self.on_denied and self._throttle.allows("denied"):
                log.error("this NATS user lacks the permission for a subject", subject=subject)
        elif self.is_connected and not isinstance(error, OSError | nats_errors.StaleConnectionError):
            if self._throttle.allows(type(error)):
                log.error("NATS client error", exc_info=error)
        elif not self._outage_is_logged and not self._quiet:
            self._outage_is_logged = True
            log.warning("waiting for NATS", url=self.address, reason=str(error) or type(error).__name__)

    async def _disconnected(self) -> None:
        self.epoch, self.down_since = self.epoch + 1, time.monotonic()
        for callback in self.on_disconnect:
            callback()

    async def _reconnected(self) -> None:
        self._outage_is_logged, self._refusal_is_logged, self.down_since = False, False, inf
        self.reconnected_at = time.monotonic()
        if not self._quiet:
            log.info("reconnected to NATS", url=self.address)
        for callback in list(self.on_reconnect):
            callback()


async def retry(step: Callable[[], Awaitable[None]], what: str) -> None:
    """Repeat a step until the broker lets it through. Its first lasting failure is logged, once."""
    pause, is_logged = 0.05, False
    while True:
        try:
            return await step()
        except BROKER_ERRORS as error:
            if pause > 1 and not is_logged:
                is_logged = True
                log.warning(f"cannot {what} yet; still trying", reason=str(error) or type(error).__name__)
        await asyncio.sleep(pause)
        pause = min(2 * pause, 2.0)

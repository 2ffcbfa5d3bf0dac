"""A client for the JSON gateway that each etcd member has on its client port."""

import asyncio
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import aiohttp

from spillway.config.etcd import EtcdAccess

# This is the default of etcd's --max-txn-ops.
MAX_OPERATIONS = 128
TIMEOUT = 1.0
# A change also waits for the members' disks.
WRITE_TIMEOUT = 2.0
# This is for reading every record, and for the check of a password, which is slow by design.
LONG_TIMEOUT = 10.0
# These gRPC codes say that the token is missing, stale or unknown.
_SIGN_IN_AGAIN = 3, 16
_MAX_ERROR = 200

Json = dict[str, Any]


class EtcdError(Exception):
    """No member has answered, or etcd has refused. A change may have been made all the same."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Entry(NamedTuple):
    value: bytes
    # The revision of its last change.
    revision: int
    lease: int


class Listing(NamedTuple):
    """A request for the keys that begin with `prefix`, and have changed after a revision."""

    prefix: str
    after: int = 0
    keys_only: bool = False


class Gateway:
    """Each call tries one member after another. Keys are given without the site's prefix."""

    def __init__(self, access: EtcdAccess) -> None:
        self._session = aiohttp.ClientSession()
        self._prefix = access.config.prefix.removesuffix("/") + "/"
        self._signing_in = asyncio.Lock()
        self.configure(access)

    def configure(self, access: EtcdAccess) -> None:
        self._access = access
        # The member that answered last comes first.
        self._endpoints = list(access.config.endpoints)
        self._token: str | None = None

    async def close(self) -> None:
        await self._session.close()

    async def grant(self, seconds: float) -> int:
        return int((await self._call("lease/grant", {"TTL": int(seconds)}))["ID"])

    async def keep_alive(self, lease: int, timeout: float) -> bool:
        """Renew a lease, and return False if it has expired."""
        answer = await self._call("lease/keepalive", {"ID": str(lease)}, timeout)
        return int(answer["result"].get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        await self._call("lease/revoke", {"ID": str(lease)})

    async def unreachable(self) -> list[str]:
        """Try each member. A call goes only to the first that answers, and would hide the rest."""
        found = []
        for endpoint in self._access.config.endpoints:
            try:
                await self._call_member(endpoint, "kv/range", {"key": self._key("")}, WRITE_TIMEOUT)
            except EtcdError:
                found.append(endpoint)
        return found

    async def read(
        self, *listings: Listing, timeout: float = TIMEOUT
    ) -> tuple[int, list[dict[str, Entry]]]:
        """Return etcd's present revision, and each listing's keys as of then."""
        ranges = [
            {
                "key": self._key(prefix),
                "range_end": self._key(prefix + "\x7f"),
                "min_mod_revision": str(after + 1),
                "keys_only": keys_only,
            }
            for prefix, after, keys_only in listings
        ]
        body = {"success": [{"request_range": each} for each in ranges]}
        answer = await self._call("kv/txn", body, timeout)
        found = [each["response_range"].get("kvs", ()) for each in answer["responses"]]
        if sum(map(len, found)) > MAX_OPERATIONS:
            # So many entries would keep the event loop from renewing the lease.
            entries = await asyncio.to_thread(list, map(self._entries, found))
        else:
            entries = list(map(self._entries, found))
        return int(answer["header"]["revision"]), entries

    async def write(
        self,
        expected: Mapping[str, bytes | None],
        changes: Mapping[str, bytes | None],
        leases: Mapping[str, int] = {},
    ) -> bool:
        """Make all changes if the keys have the `expected` values, and return whether they had.

        None stands for a key that is absent. A key in `leases` is deleted when its lease ends.
        """
        compare = [
            {"key": self._key(key), "result": "EQUAL"}
            | ({"target": "VALUE", "value": _encode(value)} if value else _ABSENT)
            for key, value in expected.items()
        ]
        success = [self._change(key, value, leases.get(key, 0)) for key, value in changes.items()]
        # With no operation at all, a member would answer by itself, even from a minority.
        success = success or [{"request_range": {"key": self._key(key)}} for key in expected]
        body = {"compare": compare, "success": success}
        answer = await self._call("kv/txn", body, WRITE_TIMEOUT)
        return bool(answer.get("succeeded"))

    def _change(self, key: str, value: bytes | None, lease: int) -> Json:
        if value is None:
            return {"request_delete_range": {"key": self._key(key)}}
        put = {"key": self._key(key), "value": _encode(value), "lease": str(lease)}
        return {"request_put": put}

    def _key(self, key: str) -> str:
        return _encode((self._prefix + key).encode())

    def _entries(self, found: Sequence[Json]) -> dict[str, Entry]:
        return {
            b64decode(each["key"]).decode(errors="replace").removeprefix(self._prefix): Entry(
                b64decode(each.get("value", "")),
                int(each["mod_revision"]),
                int(each.get("lease", 0)),
            )
            for each in found
        }

    async def _call(self, route: str, body: Json, timeout: float = TIMEOUT) -> Json:
        endpoints, errors = self._endpoints, {}
        for endpoint in list(endpoints):
            try:
                answer = await self._call_member(endpoint, route, body, timeout)
            except EtcdError as error:
                errors[endpoint] = error
            else:
                endpoints.insert(0, endpoints.pop(endpoints.index(endpoint)))
                return answer
        raise EtcdError("; ".join(f"{url}: {errors[url]}" for url in sorted(errors)))

    async def _call_member(self, endpoint: str, route: str, body: Json, timeout: float) -> Json:
        if token := self._token:
            try:
                return await self._post(endpoint, route, body, timeout, token)
            except EtcdError as error:
                if error.code not in _SIGN_IN_AGAIN:
                    raise
        if user := self._access.config.user:
            async with self._signing_in:
                if self._token == token:
                    login = {"name": user, "password": self._access.password}
                    answer = await self._post(endpoint, "auth/authenticate", login, LONG_TIMEOUT)
                    self._token = answer["token"]
        return await self._post(endpoint, route, body, timeout, self._token)

    async def _post(
        self, endpoint: str, route: str, body: Json, timeout: float, token: str | None = None
    ) -> Json:
        try:
            async with self._session.post(
                f"{endpoint}/v3/{route}",
                json=body,
                headers={"Authorization": token} if token else None,
                ssl=self._access.context,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=TIMEOUT),
            ) as response:
                text = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise EtcdError(_describe(error)) from None
        if response.status == 404 and not text.startswith(b"{"):
            raise EtcdError("this is not its client port, or it lacks --enable-grpc-gateway")
        try:
            answer = dict(json.loads(text))
        except (ValueError, TypeError):
            said = text[:_MAX_ERROR].decode(errors="replace").strip()
            raise EtcdError(f"it answered HTTP {response.status}: {said}") from None
        # A lease is renewed on a stream, whose errors have another shape.
        if isinstance(fault := answer.get("error"), dict):
            raise EtcdError(str(fault.get("message")), fault.get("grpc_code", fault.get("code")))
        if not response.ok:
            raise EtcdError(str(answer.get("message", fault)), answer.get("code"))
        return answer


_ABSENT = {"target": "CREATE", "create_revision": "0"}


def _encode(data: bytes) -> str:
    return b64encode(data).decode()


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer in time, as when etcd has lost its quorum"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return f"its certificate is refused: {str(why).rstrip('.')}; check etcd.ca"
    if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(
        error, aiohttp.ClientSSLError
    ):
        return "it cannot be connected to"
    return "it hung up; check https and etcd.certificate"

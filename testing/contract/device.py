"""What a contract test needs of a back end's device, whatever kind it is."""

from abc import ABC, abstractmethod
from time import monotonic, time

from spillway.api.messages import Action, Refusal
from spillway.model.shunt import ByteCounters, Key, Shunt, action_in
from support.waiting import eventually


class Device(ABC):
    """A real device with the domain `campus` on it. It is also the domain's `DeviceListener`."""

    # The domain's config, the back end, and what its `attach` returned.
    domain = backend = enforcer = steering = None

    def __init__(self):
        self.events = []
        self.copies = []
        self.readings = []
        self.refused = {}

    @abstractmethod
    async def start_backend(self):
        """Make a new back end and attach the domain. The device does not connect yet."""

    @abstractmethod
    async def stop_backend(self):
        """Stop the back end, as the death of the controller would."""

    @abstractmethod
    async def connect(self):
        """Let the device reach the back end, and wait until it has been reconciled."""

    @abstractmethod
    async def disconnect(self): ...

    @abstractmethod
    def wipe(self):
        """Make the device lose its state, as a reboot would."""

    @abstractmethod
    def limit_to_present_size(self):
        """Make the device refuse anything more than it has now."""

    @abstractmethod
    async def path_of(self, flow, *, opens=False):
        """Send a packet of a flow, and return "default", "bypass", "whitelist" or "block"."""

    @abstractmethod
    def send(self, flow, size):
        """Send a packet of this size from the local end of a flow."""

    def capabilities_changed(self):
        self.events.append("capabilities")

    def ports_changed(self):
        self.events.append("ports")

    def packet_copied(self, switch, port, frame):
        self.copies.append((port, frame))

    def reconciled(self, read_at, refused):
        self.readings.append(read_at)
        self.refused = dict(refused)

    @property
    def bypass(self):
        """The path of a bypass. Where there is no firewall, it is a whitelist."""
        return action_in(self.domain, Action.BYPASS)

    def shunt(self, name, request, lifetime=600):
        downgraded = action_in(self.domain, request.action) is not request.action
        key = Key("zeek", name)
        return Shunt(key, request, "campus", "a", time(), lifetime, None, downgraded=downgraded)

    def can_carry_out(self, request):
        try:
            self.enforcer.check(self.shunt("trial", request))
        except Refusal:
            return False
        return True

    def add(self, name, request, lifetime=600, share=1.0):
        """Give the enforcer a shunt, and return its key and its counters."""
        shunt = self.shunt(name, request, lifetime)
        counters = ByteCounters(active_at=monotonic())
        self.enforcer.add(shunt, lifetime and monotonic() + lifetime, counters, share)
        return shunt.key, counters

    async def install(self, *arguments, **options):
        key, counters = self.add(*arguments, **options)
        await self.enforcer.install(key)
        return key, counters

    async def until_path(self, flow, path):
        """Wait until packets take this path. A device's cache may trail its table a little."""

        async def taken():
            return await self.path_of(flow) == path

        await eventually(taken)

    async def next_reading(self):
        now = monotonic()
        await eventually(lambda: self.readings and self.readings[-1] > now)

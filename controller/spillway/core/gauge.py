"""The current rate of one entry of a shunt, timed by the switch's own clock."""

from dataclasses import dataclass

# Counters move in steps of up to half a second, which would swamp a shorter span.
_SHORTEST = 1.9


@dataclass(slots=True)
class Gauge:
    age: float
    octets: int
    # Bits a second; None until two readings of the same counter lie far enough apart.
    rate: float | None = None

    def observe(self, age: float, octets: int) -> None:
        if octets < self.octets:
            self.rate = None
        elif age - self.age >= _SHORTEST:
            self.rate = 8 * (octets - self.octets) / (age - self.age)
        elif age >= self.age:
            return
        # An entry that is younger than before has been renewed, and its last rate stands.
        self.age, self.octets = age, octets

##! The captures' two sides, for tests that write policies of their own.

@load spillway

const campus = set(192.0.2.0/24, [2001:db8:1::]/48);
const partner = set(198.51.100.0/24, [2001:db8:2::]/48);

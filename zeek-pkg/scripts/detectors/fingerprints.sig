# This matches a MODE E block header: flags, a 64-bit length and a 64-bit offset.
# The length must not be 0, which also keeps XRootD's handshake from matching.
signature spillway-mode-e-block {
  ip-proto == tcp
  payload /[\x00\x08]\x00{4}(\x00\x00\x00[^\x00]|\x00\x00[^\x00].|\x00[^\x00]..|[\x01-\x3f]...)\x00\x00/
  tcp-state originator
  event Spillway::mode_e_seen
}

# A stream that got no block of the first file starts with "end of data".
signature spillway-mode-e-end {
  ip-proto == tcp
  payload /\x08\x00{16}|[\x40\x48]\x00{15}[^\x00]/
  tcp-state originator
  event Spillway::mode_e_seen
}

# These two match a TLS hello that offers HTTP, and one that requests a session ticket.
# Handling ssl_extension instead would cost a dozen events on every TLS connection.
# The patterns are also run on a server's bytes, and the hello's type makes them stop early there.
signature spillway-ordinary-hello {
  ip-proto == tcp
  dst-port >= 1024
  payload /\x16\x03...\x01.*\x00\x10\x00.\x00.(\x02h2|\x08http)/
  tcp-state originator
  event Spillway::ordinary_hello_seen
}

signature spillway-ticket-hello {
  ip-proto == tcp
  dst-port >= 1024
  payload /\x16\x03...\x01.*\x00\x23\x00\x00/
  tcp-state originator
  event Spillway::ticket_hello_seen
}

signature spillway-xrootd-client {
  ip-proto == tcp
  payload /\x00{15}\x04\x00\x00\x07\xdc/
  tcp-state originator
}

signature spillway-xrootd-server {
  ip-proto == tcp
  payload /\x00{7}\x08/
  tcp-state responder
  requires-reverse-signature spillway-xrootd-client
  event Spillway::xrootd_seen
}

# Every TCP connection of an iperf3 test starts with the test's cookie.
signature spillway-iperf3-cookie {
  ip-proto == tcp
  payload /[a-z2-7]{36}\x00/
  tcp-state originator
  event Spillway::iperf3_seen
}

# On iperf3's control connection, a length and the test's parameters follow the cookie.
signature spillway-iperf3-control {
  ip-proto == tcp
  payload /[a-z2-7]{36}\x00\x00\x00..\{\"/
  tcp-state originator
  event Spillway::iperf3_control_seen
}

# This matches the first datagram of a UDP test, in either byte order and from old versions.
signature spillway-iperf3-udp {
  ip-proto == udp
  payload /9876|6789|\x15\xcd\x5b\x07|\x07\x5b\xcd\x15/
  payload-size == 4
  udp-state originator
  event Spillway::iperf3_seen
}

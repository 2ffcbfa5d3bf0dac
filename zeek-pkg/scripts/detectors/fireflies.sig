signature spillway-firefly {
  ip-proto == udp
  dst-port == 10514
  payload /.*firefly-json/
  event Spillway::firefly_seen
}
